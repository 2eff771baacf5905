//! The interrupts that a graph has stopped at, as one question.

use asyncagent_core::{Question, RunId, Uuid};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize, Deserialize)]
struct Interrupt {
    /// As LangGraph knows it, where all of one task's have the same id.
    own: Question,
    /// Its id for as long as it is open, if it was asked beside others.
    shown_as: Option<String>,
}

/// With none, the graph has paused at a breakpoint.
#[derive(Default, Serialize, Deserialize)]
pub struct Interrupts(Vec<Interrupt>);

impl Interrupts {
    pub fn is_pause(&self) -> bool {
        self.0.is_empty()
    }

    pub fn question(&self, next: &[String]) -> Value {
        let shown = |it: &Interrupt| {
            Some(Question { id: it.shown_as.clone()?, value: it.own.value.clone() })
        };
        match &self.0[..] {
            [] => Question::pause(next),
            [Interrupt { own, shown_as: None }] => own.value.clone(),
            several => Question::several(&Vec::from_iter(several.iter().filter_map(shown))),
        }
    }

    /// Removes those that this answers, and gives their answers by LangGraph's ids.
    pub fn take_answered(&mut self, answer: &Value) -> Value {
        let mut resume = json!({});
        self.0.retain(|it| {
            let own = it.shown_as.as_ref().map_or(Some(answer), |id| answer.get(id));
            own.inspect(|own| resume[&it.own.id] = (*own).clone()).is_none()
        });
        resume
    }

    /// What this run stops at. Any that was open before it keeps its id.
    pub fn then(&self, run_id: &RunId, asked: Vec<Question>) -> Self {
        let are_several = asked.len() > 1;
        let name = |own: Question| {
            let kept = self.0.iter().find(|it| it.own == own).and_then(|it| it.shown_as.clone());
            let new = || Uuid::new_v5(&Uuid::nil(), format!("{run_id} {}", own.id).as_bytes());
            let shown_as = kept.or_else(|| are_several.then(|| new().simple().to_string()));
            Interrupt { own, shown_as }
        };
        Self(asked.into_iter().map(name).collect())
    }
}
