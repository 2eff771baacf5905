//! Requests to allow tool calls, and a person's decisions, in the shapes of LangChain's
//! human-in-the-loop middleware.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::JsonMap;

const KINDS: [&str; 4] = ["approve", "edit", "reject", "respond"];
const YES: [&str; 7] = ["true", "yes", "y", "ok", "approve", "approved", "allow"];
const NO: [&str; 8] = ["false", "no", "n", "reject", "rejected", "refuse", "deny", "denied"];

/// Tool calls that wait for a person.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Approval {
    /// The calls, in the order that decisions are given in.
    pub calls: Vec<ProposedCall>,
    #[serde(skip)]
    asker: Asker,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Asker {
    /// One of our agents.
    Agent,
    /// LangChain's middleware in its default mode, or any graph that asks as that does.
    Batched,
    /// The same in its `per_call` mode, which takes one bare decision.
    PerCall,
}

/// One call of an [`Approval`].
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ProposedCall {
    /// The tool.
    pub name: String,
    /// Its arguments.
    pub args: Value,
    /// Which of `approve`, `edit`, `reject` and `respond` may be decided.
    pub allowed_decisions: Vec<String>,
}

/// What a person decides about one call. It converts into an answer, and so does a list of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", deny_unknown_fields)]
#[non_exhaustive]
pub enum Decision {
    /// Make the call.
    Approve {},
    /// Make it with other arguments.
    Edit {
        /// The call to make.
        edited_action: EditedCall,
    },
    /// Don't make it.
    Reject {
        /// The reason, for the model.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
    },
    /// Don't make it, and give the model this as its result.
    Respond {
        /// The result.
        message: String,
    },
}

/// The call that replaces a proposed one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EditedCall {
    /// The tool, which can't be another than was proposed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// All its arguments.
    pub args: JsonMap,
}

impl Decision {
    /// Make the call.
    pub fn approve() -> Self {
        Self::Approve {}
    }

    /// Don't make it, and tell the model why.
    pub fn refuse(reason: impl Into<String>) -> Self {
        Self::Reject { message: Some(reason.into()) }
    }

    /// Make it with these arguments in place of all its own.
    pub fn edit(args: JsonMap) -> Self {
        Self::Edit { edited_action: EditedCall { name: None, args } }
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::Approve {} => "approve",
            Self::Edit { .. } => "edit",
            Self::Reject { .. } => "reject",
            Self::Respond { .. } => "respond",
        }
    }

    /// Anything but a plain yes refuses.
    fn from_words(text: &str) -> Result<Self, String> {
        let word = text.trim().trim_end_matches(['.', '!']).to_lowercase();
        match word.as_str() {
            "" => Err("it is empty".into()),
            word if YES.contains(&word) => Ok(Self::approve()),
            word if NO.contains(&word) => Ok(Self::Reject { message: None }),
            _ => Ok(Self::refuse(text.trim())),
        }
    }
}

impl From<Decision> for Value {
    fn from(decision: Decision) -> Self {
        json!(decision)
    }
}

impl Approval {
    /// The question that asks a person to allow one call. `which` tells it from an equal call.
    pub fn question(tool: &str, args: &Value, which: &str) -> Value {
        let text = ProposedCall::new(tool, args, &Value::Null).question();
        json!({"question": text, "tool": tool, "args": args, "call": which})
    }

    /// The approval that a question's value asks for, if it asks for one.
    pub fn read(question: &Value) -> Option<Self> {
        if question["type"] == "tool_approval" {
            let name = question["name"].as_str()?;
            let call = ProposedCall::new(name, &question["args"], &question["allowed_decisions"]);
            return Some(Self { calls: vec![call], asker: Asker::PerCall });
        }
        if let Some(tool) = question["tool"].as_str().filter(|_| question["call"].is_string()) {
            let call = ProposedCall::new(tool, &question["args"], &Value::Null);
            return Some(Self { calls: vec![call], asker: Asker::Agent });
        }
        let read = |request: &Value| {
            let name = request["name"].as_str()?;
            let mut configs = question["review_configs"].as_array().into_iter().flatten();
            let config =
                configs.find(|config| config["action_name"] == name).unwrap_or(&Value::Null);
            Some(ProposedCall::new(name, &request["args"], &config["allowed_decisions"]))
        };
        let requests = question["action_requests"].as_array().filter(|all| !all.is_empty())?;
        Some(Self {
            calls: requests.iter().map(read).collect::<Option<_>>()?,
            asker: Asker::Batched,
        })
    }

    /// Its fields in a question's value.
    pub(crate) fn fields(&self) -> JsonMap {
        let request = |call: &ProposedCall| json!({"name": call.name, "args": call.args});
        let config = |call: &ProposedCall| json!({"action_name": call.name, "allowed_decisions": call.allowed_decisions});
        JsonMap::from_iter([
            ("action_requests".into(), self.calls.iter().map(request).collect()),
            ("review_configs".into(), self.calls.iter().map(config).collect()),
        ])
    }

    /// The question as a person reads it.
    pub fn text(&self) -> String {
        match &self.calls[..] {
            [call] => call.question(),
            calls => {
                let lines = (1..)
                    .zip(calls)
                    .map(|(n, call)| format!("\n{n}. `{}` with {}", call.name, call.args));
                format!(
                    "Allow these {} calls? (yes or no){}",
                    calls.len(),
                    lines.collect::<String>()
                )
            }
        }
    }

    /// One decision for each call, or why the answer can't be right. An answer is words, one
    /// decision for all the calls, a list with one for each, or `{"decisions": [...]}`.
    pub fn decide(&self, answer: &Value) -> Result<Vec<Decision>, String> {
        let count = self.calls.len();
        let mut decisions = match answer {
            // Sent on as a reason, a decision with a slip in it would refuse the call.
            Value::String(text) if text.trim_start().starts_with(['{', '[']) => {
                match serde_json::from_str(text) {
                    Ok(pasted) => return self.decide(&pasted),
                    Err(error) if text.contains(['{', '"']) => {
                        return Err(format!("it isn't valid JSON ({error})"));
                    }
                    Err(_) => vec![Decision::refuse(text.trim()); count],
                }
            }
            Value::Array(each) => each.iter().map(read_decision).collect::<Result<_, _>>()?,
            Value::Object(fields) if fields.contains_key("decisions") => match &fields["decisions"]
            {
                each @ Value::Array(_) => return self.decide(each),
                _ => return Err("`decisions` must be a list".into()),
            },
            one => match read_decision(one)? {
                edit @ Decision::Edit { .. } => vec![edit],
                decision => vec![decision; count],
            },
        };
        if decisions.len() != count {
            return Err(format!(
                "it has {} decisions for {count} calls: give one for each",
                decisions.len()
            ));
        }
        self.calls
            .iter()
            .zip(&mut decisions)
            .try_for_each(|(call, decision)| call.check(decision))?;
        Ok(decisions)
    }

    /// The answer in the form that its asker reads.
    pub(crate) fn accept(&self, answer: &Value) -> Result<Value, String> {
        let mut decisions = self.decide(answer)?;
        Ok(match (self.asker, &decisions[..]) {
            // A server of 0.1.0 takes anything else for a refusal.
            (Asker::Agent, [Decision::Approve {}]) => "yes".into(),
            (Asker::PerCall, _) => json!(decisions.pop()),
            _ => json!({"decisions": decisions}),
        })
    }
}

fn read_decision(answer: &Value) -> Result<Decision, String> {
    const EXAMPLE: &str =
        r#"a decision is yes, no, or like {"type": "edit", "edited_action": {"args": {}}}"#;
    match answer {
        Value::String(text) => Decision::from_words(text),
        Value::Bool(_) => Decision::from_words(&answer.to_string()),
        _ => Decision::deserialize(answer).map_err(|error| format!("{error}: {EXAMPLE}")),
    }
}

impl ProposedCall {
    fn new(name: &str, args: &Value, allowed: &Value) -> Self {
        let allowed_decisions =
            Vec::deserialize(allowed).unwrap_or_else(|_| KINDS.map(String::from).into());
        Self { name: name.into(), args: args.clone(), allowed_decisions }
    }

    fn question(&self) -> String {
        format!("Allow `{}` with {}? (yes or no)", self.name, self.args)
    }

    /// Also names the tool of an edit that leaves it out.
    fn check(&self, decision: &mut Decision) -> Result<(), String> {
        let Self { name, allowed_decisions, .. } = self;
        if !allowed_decisions.iter().any(|kind| kind == decision.kind()) {
            let (kind, allowed) = (decision.kind(), allowed_decisions.join(", "));
            return Err(format!("`{name}` doesn't allow `{kind}`, only: {allowed}"));
        }
        if let Decision::Edit { edited_action } = decision
            && edited_action.name.get_or_insert_with(|| name.clone()) != name
        {
            return Err(format!("an edit can change the arguments of `{name}`, and not the tool"));
        }
        Ok(())
    }
}
