use crate::conversation::{JOBS_KEY, TASKS_KEY};

/// What the model calls the tools, and what the state is saved under.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Names {
    /// The tool that starts a task.
    pub start: String,
    /// The tool that looks at one.
    pub check: String,
    /// The tool that gives one new instructions.
    pub update: String,
    /// The tool that stops one.
    pub cancel: String,
    /// The tool that lists them.
    pub list: String,
    /// The tool that waits for them.
    pub wait: String,
    /// The argument that names a task. A list of them has an `s` added.
    pub id: String,
    /// The key of the task state.
    pub state_key: String,
}

impl Names {
    /// `start_async_task` and its kin, with `task_id` and `async_tasks`. The default.
    pub fn tasks() -> Self {
        Self {
            start: "start_async_task".into(),
            check: "check_async_task".into(),
            update: "update_async_task".into(),
            cancel: "cancel_async_task".into(),
            list: "list_async_tasks".into(),
            wait: "wait_async_tasks".into(),
            id: "task_id".into(),
            state_key: TASKS_KEY.into(),
        }
    }

    /// `launch_async_subagent` and its kin, with `job_id` and `async_subagent_jobs`.
    pub fn jobs() -> Self {
        Self {
            start: "launch_async_subagent".into(),
            check: "check_async_subagent".into(),
            update: "update_async_subagent".into(),
            cancel: "cancel_async_subagent".into(),
            list: "list_async_subagent_jobs".into(),
            wait: "wait_async_subagent_jobs".into(),
            id: "job_id".into(),
            state_key: JOBS_KEY.into(),
        }
    }

    pub(crate) fn tool(&self, name: &str) -> Option<Tool> {
        let Self { start, check, update, cancel, list, wait, .. } = self;
        let tools = [Tool::Start, Tool::Check, Tool::Update, Tool::Cancel, Tool::List, Tool::Wait];
        [start, check, update, cancel, list, wait]
            .iter()
            .position(|known| *known == name)
            .map(|place| tools[place])
    }
}

impl Default for Names {
    fn default() -> Self {
        Self::tasks()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tool {
    Start,
    Check,
    Update,
    Cancel,
    List,
    Wait,
}
