//! A program's output without what was meant for a terminal.

use vte::{Params, Parser, Perform};

/// Text with no escape sequences, and no line that a lone carriage return has had overwritten.
#[derive(Default)]
pub struct Plain {
    parser: Parser,
    screen: Screen,
}

#[derive(Default)]
struct Screen {
    text: String,
    line_start: usize,
    /// Whether a carriage return has come, and nothing after it.
    has_returned: bool,
    /// Whether the last line has been overwritten, as a spinner's is.
    is_redrawn: bool,
    /// The least that the text has been cut back to.
    shortest: Option<usize>,
}

impl Plain {
    pub fn push(&mut self, bytes: &[u8]) {
        self.parser.advance(&mut self.screen, bytes);
    }

    pub fn text(&self) -> &str {
        &self.screen.text
    }

    pub fn into_text(self) -> String {
        self.screen.text
    }

    /// The text that looks final, and a last line that doesn't.
    pub fn split(&self) -> (&str, &str) {
        let Screen { text, line_start, has_returned, is_redrawn, .. } = &self.screen;
        text.split_at(if *has_returned || *is_redrawn { *line_start } else { text.len() })
    }

    /// Where text has been taken back from, since the last call.
    pub fn take_rewind(&mut self) -> Option<usize> {
        self.screen.shortest.take()
    }

    pub fn keep_last(&mut self, bytes: usize) {
        let Screen { text, line_start, .. } = &mut self.screen;
        let cut = text.ceil_char_boundary(text.len().saturating_sub(bytes));
        text.drain(..cut);
        *line_start = line_start.saturating_sub(cut);
    }
}

impl Screen {
    fn overwrite(&mut self) {
        if std::mem::take(&mut self.has_returned) {
            self.text.truncate(self.line_start);
            self.shortest.get_or_insert(self.line_start);
            self.is_redrawn = true;
        }
    }
}

impl Perform for Screen {
    fn print(&mut self, c: char) {
        self.overwrite();
        self.text.push(c);
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            b'\r' => self.has_returned = true,
            b'\n' => {
                self.text.push_str(if self.has_returned { "\r\n" } else { "\n" });
                (self.line_start, self.has_returned, self.is_redrawn) =
                    (self.text.len(), false, false);
            }
            // A byte that isn't UTF-8 comes here too.
            0x80.. => self.print(char::REPLACEMENT_CHARACTER),
            _ => self.print(byte.into()),
        }
    }

    fn csi_dispatch(&mut self, _: &Params, _: &[u8], _: bool, action: char) {
        // It erases the line.
        if action == 'K' {
            self.overwrite();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_escapes_and_overwritten_lines_go_however_the_bytes_are_split() {
        let cases = [
            ("\x1b[31mred\x1b[0m é\tok\r\nnext\n", "red é\tok\r\nnext\n"),
            ("kept\n\r| 1%\r/ 50%\r\x1b[Kanswer", "kept\nanswer"),
            ("\x1b]8;;https://example.com\x07link\x1b]8;;\x1b\\ done\r", "link done"),
            ("a\x08b\0c\r\r\n", "a\x08b\0c\r\n"),
        ];
        for (written, expected) in cases {
            for size in [1, 2, 100] {
                let mut plain = Plain::default();
                written.as_bytes().chunks(size).for_each(|chunk| plain.push(chunk));
                assert_eq!(plain.text(), expected, "in chunks of {size}");
            }
        }
    }
}
