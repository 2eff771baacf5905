//! LangGraph Server, Aegra, and the minimal servers that people write for deepagents.

use asyncagent_core::{
    ClientError, JsonMap, Message, Observation, OpenCalls, Question, Role, RunRequest, Status,
    TaskRef, ThreadId, Unanswered, async_trait,
};
use serde_json::{Value, json};

use super::{
    Creation, Dialect,
    run::{KEY, RETRY, WireRun},
};
use crate::{
    transport::{Request, Transport},
    wire,
};

pub struct Langgraph;

/// The body that creates a run, from input, from the value that resumes it, or from neither.
pub fn run_body(request: &RunRequest, resume: Option<&Value>) -> Value {
    let mut body =
        json!({"assistant_id": request.graph_id, "multitask_strategy": request.strategy});
    match resume {
        Some(resume) => body["command"] = json!({"resume": resume}),
        // No input goes on from the last checkpoint. Aegra wants one named, and takes this for the last.
        None if request.messages.is_empty() => body["checkpoint"] = json!({}),
        None => body["input"] = wire::input(&request.messages),
    }
    if let Some(webhook) = &request.webhook {
        body["webhook"] = json!(webhook);
    }
    body
}

fn open_question(state: &Value) -> Option<Question> {
    let by_task = state["interrupts"].as_object().into_iter().flat_map(JsonMap::values);
    let in_tasks = state["tasks"].as_array().into_iter().flatten().map(|task| &task["interrupts"]);
    [&state["interrupts"], &state["values"]["__interrupt__"]]
        .into_iter()
        .chain(by_task)
        .chain(in_tasks)
        .find_map(wire::question)
}

fn next_nodes(state: &Value) -> Option<String> {
    let names: Vec<_> = state["next"].as_array()?.iter().filter_map(Value::as_str).collect();
    Some(names.join(", ")).filter(|names| !names.is_empty())
}

impl Langgraph {
    /// The state as this run left it. The thread's own may already be a later run's.
    async fn state_after(
        &self,
        http: &Transport,
        task: &TaskRef,
        run: &WireRun,
        earlier: &[WireRun],
    ) -> Result<Value, ClientError> {
        let state = self.state(http, &task.thread_id).await?;
        let is_its_own = |state: &Value| {
            state["metadata"]["run_id"].as_str().is_none_or(|id| id == task.run_id.as_str())
        };
        // An answer or a retry that leads to a question or an error saves no checkpoint of its own.
        let continued = (run.is_answer() || run.is_retry())
            && earlier.iter().any(|run| state["metadata"]["run_id"] == run.id.as_str());
        if is_its_own(&state) || continued {
            return Ok(state);
        }
        // Aegra keeps each run's output, and fails on a history that is filtered.
        if let Some(output) = run.body.get("output") {
            return Ok(json!({"values": output}));
        }
        let body = json!({"limit": 1, "metadata": {"run_id": task.run_id}});
        let history = match http
            .optional(http.post(&["threads", task.thread_id.as_str(), "history"])?.json(&body))
            .await
        {
            // Asking again wouldn't help, and the run has ended all the same.
            Err(ClientError::Http { status: 400 | 422, .. }) => None,
            history => history?,
        };
        let own =
            history.and_then(|mut history| history.get_mut(0).map(Value::take)).filter(is_its_own);
        Ok(own.unwrap_or_default())
    }
}

#[async_trait]
impl Dialect for Langgraph {
    async fn create(
        &self,
        http: &Transport,
        thread: &ThreadId,
        run: &Creation<'_>,
    ) -> Result<Request, ClientError> {
        let mut body = run_body(run.request, run.resume.as_ref());
        body["metadata"] = json!({KEY: run.request.key});
        body["config"] = json!({"metadata": body["metadata"]});
        if run.request.messages.is_empty() && run.resume.is_none() {
            (body["metadata"][RETRY], body["config"]["metadata"][RETRY]) =
                (true.into(), true.into());
        }
        if run.repeatable {
            body["multitask_strategy"] = "reject".into();
        }
        Ok(http.post(&["threads", thread.as_str(), "runs"])?.json(&body))
    }

    fn get(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError> {
        http.get(&["threads", task.thread_id.as_str(), "runs", task.run_id.as_str()])
    }

    fn list(&self, http: &Transport, thread: &ThreadId) -> Result<Request, ClientError> {
        Ok(http.get(&["threads", thread.as_str(), "runs"])?.query("limit=100"))
    }

    fn cancel(&self, http: &Transport, task: &TaskRef) -> Result<Request, ClientError> {
        let request = http.post(&[
            "threads",
            task.thread_id.as_str(),
            "runs",
            task.run_id.as_str(),
            "cancel",
        ])?;
        Ok(request.query("wait=1&action=interrupt"))
    }

    async fn state(&self, http: &Transport, thread: &ThreadId) -> Result<Value, ClientError> {
        // Aegra has the values only in the state, and a minimal server only in the thread.
        match http.optional(http.get(&["threads", thread.as_str(), "state"])?).await? {
            Some(state) => Ok(state),
            None => Ok(http.repeatable(http.get(&["threads", thread.as_str()])?).await?),
        }
    }

    async fn outcome(
        &self,
        http: &Transport,
        task: &TaskRef,
        run: &WireRun,
        earlier: &[WireRun],
        seen: &mut Observation,
    ) -> Result<Value, ClientError> {
        let mut state = self.state_after(http, task, run, earlier).await?;
        // A run that asks is `success` on LangGraph Server, and `interrupted` on Aegra.
        let breakpoint = next_nodes(&state).filter(|_| seen.status == Status::Success);
        let breakpoint = breakpoint.map(|nodes| Question {
            id: String::new(),
            value: format!("Go on with {nodes}?").into(),
        });
        if matches!(seen.status, Status::Success | Status::Cancelled | Status::Waiting)
            && let Some(question) = open_question(&state).or(breakpoint)
        {
            (seen.status, seen.question) = (Status::Waiting, Some(question));
        }
        wire::read_values(seen, &state["values"], run.key.as_deref());

        if seen.status == Status::Error && seen.error.is_none() {
            let tasks = state["tasks"].as_array().into_iter().flatten();
            seen.error =
                tasks.chain([&state]).find_map(|holder| wire::error_text(&holder["error"]));
        }
        if seen.status == Status::Error && seen.error.is_none() {
            let thread = http.optional(http.get(&["threads", task.thread_id.as_str()])?).await?;
            seen.error = thread.and_then(|thread| wire::error_text(&thread["error"]));
        }
        Ok(state.get_mut("values").map(Value::take).unwrap_or_default())
    }

    async fn progress(&self, http: &Transport, task: &TaskRef, seen: &mut Observation) {
        let Ok(request) = http.get(&["threads", task.thread_id.as_str(), "state"]) else { return };
        let state = http.once(&request).await.unwrap_or_default();
        if state["metadata"]["run_id"] == task.run_id.as_str() {
            seen.progress.activity = next_nodes(&state).map(|nodes| format!("in {nodes}"));
            seen.progress.steps = state["metadata"]["step"].as_u64();
            seen.progress.active_at = wire::time(&state["created_at"]);
        }
    }

    async fn resume(
        &self,
        http: &Transport,
        thread: &ThreadId,
        answer: Value,
    ) -> Result<Value, ClientError> {
        let state = http.optional(http.get(&["threads", thread.as_str(), "state"])?).await?;
        // A minimal server would take the command for a run with no input.
        let state = state.ok_or(ClientError::Unsupported("pass on a person's answer"))?;
        // By id, so that it reaches one question only, and `false` or an object is a plain answer.
        Ok(match open_question(&state).filter(|question| !question.id.is_empty()) {
            Some(question) => json!({question.id: answer}),
            None => answer,
        })
    }

    async fn dropped_calls(
        &self,
        http: &Transport,
        thread: &ThreadId,
    ) -> Result<Vec<Message>, ClientError> {
        let state = http.optional(http.get(&["threads", thread.as_str(), "state"])?).await?;
        let Some((asked, state)) = state.and_then(|state| Some((open_question(&state)?, state)))
        else {
            return Ok(Vec::new());
        };
        let mut messages = wire::messages(&state["values"]["messages"]);
        let last_turn = messages.split_off(
            messages.iter().rposition(|message| message.role != Role::Tool).unwrap_or(0),
        );
        let (mut open, mut results) = (OpenCalls::default(), Vec::new());
        for message in last_turn {
            open.append(&mut Vec::new(), message, Unanswered::Interrupted);
        }
        open.close_for(&mut results, &asked);
        for result in &mut results {
            // The server then stores it once, however often it is sent.
            result.id = result
                .tool_call_id
                .as_ref()
                .map(|call| format!("dropped-{}-{call}", messages.len()));
        }
        Ok(results)
    }

    fn narrowing(&self, ids: &[&ThreadId]) -> JsonMap {
        let mut additions = JsonMap::from_iter([("select".into(), json!(["thread_id", "status"]))]);
        additions.extend((!ids.is_empty()).then(|| ("ids".into(), json!(ids))));
        // An order that doesn't shift under the pages while tasks run.
        additions.insert("sort_by".into(), "created_at".into());
        additions.insert("sort_order".into(), "asc".into());
        additions
    }
}
