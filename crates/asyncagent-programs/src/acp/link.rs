//! An agent's process, and the connection to it.

use std::{sync::Arc, time::Duration};

use agent_client_protocol::{
    Agent, ByteStreams, Client, on_receive_notification, on_receive_request,
    v1::{
        ConnectionTo,
        schema::{
            CancelNotification, RequestPermissionOutcome, RequestPermissionRequest,
            RequestPermissionResponse, SessionId, SessionNotification,
        },
    },
};
use asyncagent_asgi_local::{GraphError, RunContext};
use tokio::{
    sync::{SetOnce, mpsc, oneshot, watch},
    time::timeout,
};
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};

use crate::{Process, Program, json_lines, log_tail};

/// How long an agent has to end its turn, and then to exit, before it gets a signal.
const COURTESY: Duration = Duration::from_millis(500);

pub enum Event {
    Update(Box<SessionNotification>),
    Permission(Box<RequestPermissionRequest>, oneshot::Sender<RequestPermissionOutcome>),
}

pub struct Link {
    pub agent: ConnectionTo<Agent>,
    /// What it sends, in order.
    pub events: mpsc::Receiver<Event>,
    pub process: Process,
    /// The end of its standard error. It closes when that does.
    pub log: watch::Receiver<String>,
    /// The session whose turn is under way.
    pub turn: Arc<watch::Sender<Option<SessionId>>>,
}

impl Link {
    /// Starts the agent. It is stopped when the run is, however that ends.
    pub async fn open(program: &Program, run: &RunContext) -> Result<Self, GraphError> {
        let (turn, connection) = (Arc::new(watch::Sender::new(None)), Arc::new(SetOnce::new()));
        let ((updates, events), (logged, log)) =
            (mpsc::channel(256), watch::channel(String::new()));
        let start = || {
            let (process, pipes) = program.spawn()?;
            tokio::spawn(log_tail(pipes.stderr, move |log| drop(logged.send_replace(log.into()))));
            let (requests, connected) = (updates.clone(), connection.clone());
            let serve = Client
                .v1()
                .on_receive_notification(
                    async move |update: SessionNotification, _| {
                        let _ = updates.send(Event::Update(update.into())).await;
                        Ok(())
                    },
                    on_receive_notification!(),
                )
                .on_receive_request(
                    async move |request: RequestPermissionRequest,
                                responder,
                                agent: ConnectionTo<Agent>| {
                        let (decide, decision) = oneshot::channel();
                        let _ = requests.send(Event::Permission(request.into(), decide)).await;
                        agent.spawn(async move {
                            let outcome =
                                decision.await.unwrap_or(RequestPermissionOutcome::Cancelled);
                            responder.respond(RequestPermissionResponse::new(outcome))
                        })
                    },
                    on_receive_request!(),
                )
                .connect_with(
                    ByteStreams::new(pipes.stdin.compat_write(), json_lines(pipes.stdout).compat()),
                    async move |agent: ConnectionTo<Agent>| {
                        let _ = connected.set(agent);
                        std::future::pending::<Result<(), _>>().await
                    },
                );
            let (serving, turn, connection) =
                (tokio::spawn(serve), turn.clone(), connection.clone());
            let stop = {
                let process = process.clone();
                async move {
                    let session = turn.borrow().clone();
                    if let Some((session, agent)) = session.zip(connection.get()) {
                        let _ = agent.send_notification(CancelNotification::new(session));
                        let mut turn = turn.subscribe();
                        let _ =
                            timeout(COURTESY, async { drop(turn.wait_for(Option::is_none).await) })
                                .await;
                    }
                    // That closes its standard input.
                    serving.abort();
                    let _ = timeout(COURTESY, process.ended()).await;
                    process.stop().await;
                }
            };
            Ok((process, stop))
        };
        let process = run.with_cleanup(start).await?;
        let agent = tokio::select! {
            biased;
            agent = connection.wait() => agent.clone(),
            status = process.ended() => return Err(format!("it exited at once ({})", status?).into()),
        };
        Ok(Self { agent, events, process, log, turn })
    }
}
