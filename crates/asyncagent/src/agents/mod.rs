//! The kinds of configured agent.

mod programs;
mod python;

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use asyncagent_agent::{Agent, Provider};
use asyncagent_asgi_local::{Graph, RunContext, Server, Step};
use asyncagent_core::{Message, Role};
use asyncagent_middleware::Middleware;
use asyncagent_programs::{InWorktree, Repository};
use serde_json::Value;

use crate::config::{self, AgentConfig, Config};

/// Registers every agent, or none if one has a mistake. Returns the supervisors' middleware.
pub async fn register(config: &Config, server: &Server) -> Result<HashMap<String, Middleware>> {
    let (mut ready, mut supervisors) = (Vec::new(), HashMap::new());
    let mut graphs = python::graphs(config, server).await?;
    for (name, agent) in &config.agents {
        let repository = || programs::repository(config, name, agent);
        let register = if let Some(graph) = graphs.remove(name) {
            hosting(graph, None)
        } else if agent.command.is_some() {
            hosting(programs::command_agent(config, name, agent)?, repository().await?)
        } else if agent.acp.is_some() {
            hosting(programs::acp_agent(config, name, agent)?, repository().await?)
        } else if let Some(model) = &agent.model {
            let mut built = model_agent(provider(config, name, agent, model)?, agent);
            built = programs::mcp_tools(config, name, agent)
                .await?
                .into_iter()
                .fold(built, Agent::with_tool);
            if let Some(given) = &agent.output_schema {
                built = built
                    .with_output_schema(config.schema(["agents", name, "output_schema"], given)?);
            }
            if !agent.subagents.is_empty() {
                let subagents = middleware(config, &agent.subagents, server)?;
                supervisors.insert(name.clone(), subagents.clone());
                built = built.with_subagents(subagents);
            }
            hosting(built, repository().await?)
        } else {
            hosting(echo(agent.echo.as_ref().map(|echo| echo.delay).unwrap_or_default()), None)
        };
        ready.push((name, agent, register));
    }
    // Supervisors go last, since one that resumes may launch at once.
    ready.sort_by_key(|(_, agent, _)| !agent.subagents.is_empty());
    ready.into_iter().for_each(|(name, _, register)| register(server, name));
    Ok(supervisors)
}

type Registration = Box<dyn FnOnce(&Server, &str)>;

fn hosting(graph: impl Graph, repository: Option<Repository>) -> Registration {
    Box::new(|server, name| match repository {
        Some(repository) => server.register(name, InWorktree::new(repository, graph)),
        None => server.register(name, graph),
    })
}

fn echo(delay: Duration) -> impl Graph {
    move |run: RunContext| async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let asked = run.messages().iter().rfind(|message| message.role == Role::Human);
        let mut step = Step::from(Message::ai(
            asked.map(|message| message.content.clone()).unwrap_or_default(),
        ));
        step.data = asked.and_then(Message::input).map(|input| Value::from(input.clone()).into());
        Ok(step)
    }
}

fn provider(config: &Config, name: &str, agent: &AgentConfig, model: &str) -> Result<Provider> {
    let mistake = |key: &str, problem: String| config.mistake(&["agents", name, key], problem);
    let mut provider = Provider::new(model).map_err(|error| mistake("model", error.0))?;
    if let Some(url) = &agent.base_url {
        provider = provider
            .with_base_url(url)
            .map_err(|error| mistake("base_url", format!("`base_url`: {error}")))?;
    }
    provider = provider
        .with_headers(&agent.headers)
        .map_err(|error| mistake("headers", format!("`headers`: {error}")))?
        .with_extra_body(agent.extra_body.clone());
    if let Some(temperature) = agent.temperature {
        if !(temperature.is_finite() && temperature >= 0.0) {
            return Err(mistake("temperature", "`temperature` must be a number, 0 or more".into()));
        }
        provider = provider.with_temperature(temperature);
    }
    provider =
        agent.max_tokens.map(u64::from).into_iter().fold(provider, Provider::with_max_tokens);
    provider = agent.reasoning_effort.into_iter().fold(provider, Provider::with_reasoning_effort);
    provider = agent.idle_timeout.into_iter().fold(provider, Provider::with_idle_timeout);
    if let Some(variable) = &agent.api_key_env {
        // People paste the key itself here, so only what looks like a name is repeated.
        let is_name =
            variable.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_');
        let problem = match is_name {
            true => format!("the variable {variable} is not set: set it to the key"),
            false => "`api_key_env` must be the name of a variable that is set, such as \"MY_KEY\""
                .into(),
        };
        provider = provider.with_api_key(
            config::variable(variable).ok_or_else(|| mistake("api_key_env", problem))?,
        );
    }
    match provider.key_variable().filter(|variable| config::variable(variable).is_none()) {
        Some(variable) => Err(mistake(
            "model",
            format!("the model `{model}` needs a key: set the variable {variable}"),
        )),
        None => Ok(provider),
    }
}

fn model_agent(provider: Provider, config: &AgentConfig) -> Agent {
    let mut agent =
        Agent::new(provider).with_system_prompt(config.system_prompt.clone().unwrap_or_default());
    if config.ask_person {
        agent = agent.with_questions();
    }
    if config.message_supervisor {
        agent = agent.with_supervisor_messages();
    }
    agent = config.max_steps.map(usize::from).into_iter().fold(agent, Agent::with_max_steps);
    agent =
        config.max_concurrent.map(usize::from).into_iter().fold(agent, Agent::with_max_concurrent);
    agent = config.token_budget.into_iter().fold(agent, Agent::with_token_budget);
    agent = config.retry_for.into_iter().fold(agent, Agent::with_retry_for);
    config.compact_at.into_iter().fold(agent, Agent::with_compaction_at)
}

pub fn middleware(config: &Config, subagents: &[String], server: &Server) -> Result<Middleware> {
    let specs = subagents.iter().filter_map(|name| config.subagents.get(name).cloned());
    let mut builder = Middleware::builder().subagents(specs).local(server.client());
    if let Some(depth) = config.limits.max_depth {
        builder = builder.max_depth(depth);
    }
    if let Some(tasks) = config.limits.max_tasks {
        builder = builder.max_tasks(tasks);
    }
    if let Some(failures) = config.limits.max_failures {
        builder = builder.max_failures(failures);
    }
    builder.build().map_err(|error| config.spec_mistake(error))
}
