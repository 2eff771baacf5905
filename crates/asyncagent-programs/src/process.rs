//! A program that has been started, as we see it through its keeper.

use std::{io, process::ExitStatus, sync::Arc, time::Duration};

use asyncagent_core::mend_surrogates;
use bytes::Bytes;
use futures::StreamExt;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite},
    process::Command,
    sync::SetOnce,
    time::sleep,
};
use tokio_util::{
    codec::{AnyDelimiterCodec, FramedRead},
    io::{ReaderStream, StreamReader},
    sync::{CancellationToken, DropGuard},
};

use crate::{ProgramError, plain::Plain};

/// The longest message of a program that speaks lines of JSON.
const MAX_LINE: usize = 64 << 20;

/// A program's standard output or error. It ends with the program, whoever else holds it open.
pub type Output = Box<dyn AsyncRead + Send + Unpin>;

/// A program's standard streams.
#[non_exhaustive]
pub struct Pipes {
    /// What it reads.
    pub stdin: Box<dyn AsyncWrite + Send + Unpin>,
    /// What it writes.
    pub stdout: Output,
    /// What it logs.
    pub stderr: Output,
}

type End = Arc<SetOnce<Result<ExitStatus, ProgramError>>>;

/// A program with all that it starts. They are stopped when the last clone is dropped.
#[derive(Clone)]
pub struct Process {
    stop: CancellationToken,
    _guard: Arc<DropGuard>,
    end: End,
}

impl Process {
    /// `keeper` is the command that starts its keeper.
    #[cfg(unix)]
    pub(crate) fn start(
        mut keeper: Command,
        error: impl Fn(&str) -> ProgramError + Send + 'static,
    ) -> io::Result<(Self, Pipes)> {
        use std::{
            mem::MaybeUninit,
            os::{
                fd::{AsFd, OwnedFd},
                unix::{net::UnixStream, process::ExitStatusExt},
            },
            process::Stdio,
        };

        use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
        use tokio::{io::AsyncWriteExt, net::unix::pipe};

        let ((control, theirs), (stdin, input)) = (UnixStream::pair()?, pipe::pipe()?);
        let (input, mut space) =
            (input.into_blocking_fd()?, [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let (files, mut beside) = ([input.as_fd()], SendAncillaryBuffer::new(&mut space));
        beside.push(SendAncillaryMessage::ScmRights(&files));
        sendmsg(&control, &[io::IoSlice::new(&[0])], &mut beside, SendFlags::empty())?;
        control.set_nonblocking(true)?;
        let mut control = tokio::net::UnixStream::from_std(control)?;
        keeper.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut keeper = keeper.spawn()?;

        let (stop, end) = (CancellationToken::new(), End::default());
        let pipes = Pipes {
            stdin: Box::new(stdin),
            stdout: until_the_end(keeper.stdout.take(), &end)?,
            stderr: until_the_end(keeper.stderr.take(), &end)?,
        };
        let process =
            Self { stop: stop.clone(), _guard: stop.clone().drop_guard().into(), end: end.clone() };
        tokio::spawn(async move {
            if stop.run_until_cancelled(keeper.wait()).await.is_none() {
                let _ = (control.shutdown().await, keeper.wait().await);
            }
            let mut last_word = String::new();
            let _ = control.read_to_string(&mut last_word).await;
            let (kind, rest) = last_word.split_once(' ').unwrap_or(("", "its keeper was killed"));
            let status = rest.parse().ok().filter(|_| kind == "exit").map(ExitStatus::from_raw);
            let _ = end.set(status.ok_or_else(|| error(rest)));
        });
        Ok((process, pipes))
    }

    #[cfg(not(unix))]
    pub(crate) fn start(_: Command, _: impl Fn(&str) -> ProgramError) -> io::Result<(Self, Pipes)> {
        Err(io::Error::other("programs need Linux or macOS, where their processes can be stopped"))
    }

    /// Resolves once it has exited and all that it left behind has been ended, or it couldn't start.
    pub async fn ended(&self) -> Result<ExitStatus, ProgramError> {
        self.end.wait().await.clone()
    }

    /// Sends `SIGTERM` to it and its descendants, kills them three seconds later, and resolves once
    /// none is left.
    pub async fn stop(self) {
        self.stop.cancel();
        self.end.wait().await;
    }
}

fn until_the_end(
    pipe: Option<impl AsyncRead + Send + Unpin + 'static>,
    end: &End,
) -> io::Result<Output> {
    let state = (
        ReaderStream::with_capacity(pipe.ok_or(io::ErrorKind::BrokenPipe)?, 64 << 10),
        end.clone(),
    );
    let chunks = futures::stream::unfold(state, |(mut chunks, end)| async {
        let chunk = tokio::select! {
            biased;
            chunk = chunks.next() => chunk,
            // It may have handed the pipe to a daemon that isn't its descendant, as `ssh` does.
            () = async { end.wait().await; sleep(Duration::from_millis(200)).await } => None,
        };
        Some((chunk?, (chunks, end)))
    });
    Ok(Box::new(StreamReader::new(Box::pin(chunks.fuse()))))
}

/// Makes each line valid UTF-8 with whole surrogates. An SDK skips a line that it can't read, and
/// its call would then wait in vain.
pub fn json_lines(pipe: Output) -> Output {
    let codec = AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), MAX_LINE);
    Box::new(StreamReader::new(FramedRead::new(pipe, codec).map(|line| {
        let mut line =
            String::from_utf8_lossy(&line.map_err(io::Error::other)?).into_owned().into_bytes();
        mend_surrogates(&mut line);
        line.push(b'\n');
        io::Result::Ok(Bytes::from(line))
    })))
}

/// Reads a log to its end, and gives its last 16 KiB as plain text, also to `on_more` as they change.
pub async fn log_tail(mut pipe: Output, mut on_more: impl FnMut(&str)) -> String {
    let (mut plain, mut chunk) = (Plain::default(), Vec::with_capacity(64 << 10));
    while let Ok(1..) = pipe.read_buf(&mut chunk).await {
        plain.push(&chunk);
        plain.keep_last(16 << 10);
        on_more(plain.text());
        chunk.clear();
    }
    plain.into_text()
}

/// As much of the end of a log as an error shows.
pub fn last_words(log: &str) -> &str {
    log[log.floor_char_boundary(log.len().saturating_sub(2_000))..].trim()
}
