//! Lines from a person at a terminal, or from a pipe.

use std::{
    io::{self, BufRead, IsTerminal},
    sync::{Arc, Mutex},
    thread,
};

use anyhow::Result;
use rustyline::{DefaultEditor, ExternalPrinter, error::ReadlineError};
use tokio::sync::mpsc;

use crate::terminal;

pub enum Input {
    Line(String),
    /// Ctrl-C.
    Interrupt,
    Unreadable(String),
}

/// Prints one line, above the prompt if there is one.
pub type Printer = Box<dyn FnMut(&str)>;

pub struct Console {
    /// It closes at the end of input.
    pub input: mpsc::Receiver<Input>,
    pub print: Printer,
    /// The terminal's width. `None` for a pipe.
    pub columns: Option<usize>,
    pub mode: SavedMode,
}

pub fn open() -> Result<Console> {
    let (sender, input) = mpsc::channel(1);
    let mode = SavedMode::now();
    if io::stdin().is_terminal() && io::stdout().is_terminal() {
        let mut editor = DefaultEditor::new()?;
        // A terminal that can't edit lines has no printer, and is read like a pipe.
        if let Ok(printer) = editor.create_external_printer() {
            let columns = editor.dimensions().map_or(80, |(columns, _)| columns.into());
            thread::spawn(move || edit_lines(editor, &sender));
            let printer = Arc::new(Mutex::new(printer));
            let print = Box::new(move |line: &str| {
                let _ = printer
                    .lock()
                    .map(|mut printer| printer.print(terminal::harmless(line) + "\n"));
            });
            terminal::divert_log(Some(print.clone()));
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
    Ok(Console { input, print: Box::new(terminal::say), columns: None, mode })
}

fn edit_lines(mut editor: DefaultEditor, sender: &mpsc::Sender<Input>) {
    loop {
        let input = match editor.readline("> ") {
            Ok(line) if matches!(line.trim(), "/quit" | "/exit") => return,
            Ok(line) => {
                let _ = editor.add_history_entry(&line);
                Input::Line(line)
            }
            Err(ReadlineError::Interrupted) => Input::Interrupt,
            Err(_) => return,
        };
        if sender.blocking_send(input).is_err() {
            return;
        }
    }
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
