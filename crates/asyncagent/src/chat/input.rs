//! Lines from a person at a terminal, or from a pipe.

use std::{
    io::{self, BufRead, IsTerminal},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Result;
use rustyline::{
    Cmd, Config, DefaultEditor, ExternalPrinter, KeyCode, KeyEvent, Modifiers, error::ReadlineError,
};
use tokio::sync::{mpsc, oneshot};

use crate::terminal;

pub enum Input {
    Line(String),
    /// Ctrl-C.
    Interrupt,
    Unreadable(String),
    /// Ctrl-D or `/quit`. The reply says whether to leave.
    Leave(oneshot::Sender<bool>),
}

/// Prints one line, above the prompt if there is one.
pub type Printer = Arc<dyn Fn(&str) + Send + Sync>;

pub struct Console {
    /// It closes at the end of input.
    pub input: mpsc::Receiver<Input>,
    pub print: Printer,
    /// The terminal's width. `None` for a pipe.
    pub columns: Option<usize>,
    pub mode: SavedMode,
}

/// `history` is the file that keeps what a person has typed.
pub fn open(history: Option<PathBuf>) -> Result<Console> {
    let (sender, input) = mpsc::channel(1);
    let mode = SavedMode::now();
    if io::stdin().is_terminal() && io::stdout().is_terminal() {
        let mut editor =
            DefaultEditor::with_config(Config::builder().max_history_size(1_000)?.build())?;
        editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        // A terminal that can't edit lines has no printer, and is read like a pipe.
        if let Ok(printer) = editor.create_external_printer() {
            let columns = editor.dimensions().map_or(80, |(columns, _)| columns.into());
            thread::spawn(move || edit_lines(editor, history, &sender));
            let printer = Mutex::new(printer);
            let print: Printer = Arc::new(move |line: &str| {
                let _ = printer
                    .lock()
                    .map(|mut printer| printer.print(terminal::harmless(line) + "\n"));
            });
            let log = print.clone();
            terminal::divert_log(Some(Box::new(move |line| log(line))));
            return Ok(Console { input, print, columns: Some(columns), mode });
        }
    }
    thread::spawn(move || {
        for (number, line) in (1..).zip(io::stdin().lock().lines()) {
            let broken =
                line.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::InvalidData);
            let input = match line {
                Ok(line) => Input::Line(line.trim_start_matches('\u{feff}').into()),
                Err(error) => {
                    Input::Unreadable(format!("line {number} of the input was skipped: {error}"))
                }
            };
            if sender.blocking_send(input).is_err() || broken {
                return;
            }
        }
    });
    Ok(Console { input, print: Arc::new(terminal::say), columns: None, mode })
}

fn edit_lines(mut editor: DefaultEditor, history: Option<PathBuf>, sender: &mpsc::Sender<Input>) {
    history.iter().for_each(|file| _ = editor.load_history(file));
    loop {
        let input = match read_lines(&mut editor) {
            Ok(line) if !matches!(line.trim(), "/quit" | "/exit") => {
                let _ = editor.add_history_entry(&line);
                history.iter().for_each(|file| _ = editor.append_history(file));
                Input::Line(line)
            }
            Ok(_) | Err(ReadlineError::Eof) => {
                let (reply, must_leave) = oneshot::channel();
                let _ = sender.blocking_send(Input::Leave(reply));
                if must_leave.blocking_recv().unwrap_or(true) {
                    return;
                }
                continue;
            }
            Err(ReadlineError::Interrupted) => Input::Interrupt,
            Err(_) => return,
        };
        if sender.blocking_send(input).is_err() {
            return;
        }
    }
}

/// A backslash at the end of a line is a line break.
fn read_lines(editor: &mut DefaultEditor) -> rustyline::Result<String> {
    let mut text = editor.readline("> ")?;
    while text.ends_with('\\') {
        text.pop();
        text = format!("{text}\n{}", editor.readline("  ")?);
    }
    Ok(text)
}

/// Puts the terminal back as it was, should we leave while a line is being edited.
pub struct SavedMode(#[cfg(unix)] Option<rustix::termios::Termios>);

impl SavedMode {
    fn now() -> Self {
        Self(
            #[cfg(unix)]
            rustix::termios::tcgetattr(io::stdin()).ok(),
        )
    }
}

#[cfg(unix)]
impl Drop for SavedMode {
    fn drop(&mut self) {
        if let Some(mode) = &self.0 {
            let _ = rustix::termios::tcsetattr(
                io::stdin(),
                rustix::termios::OptionalActions::Now,
                mode,
            );
        }
    }
}
