//! Configured LangGraph graphs. Those with the same settings share their processes.

use std::{collections::BTreeMap, path::Path};

use anyhow::Result;
use asyncagent_asgi_local::Server;
use asyncagent_programs::{Program, Project, ProjectError, PythonGraph};
use asyncagent_server::Api;

use crate::{
    config::{AgentConfig, Config},
    terminal,
};

fn project(config: &Config, agent: &AgentConfig, server: &Server) -> Result<Project> {
    let here = std::path::absolute(config.folder())?;
    let folder = here.join(agent.cwd.as_deref().unwrap_or(Path::new("")));
    let python = match &agent.python {
        Some(path) if path.components().count() > 1 => here.join(path),
        Some(name) => name.clone(),
        None => Project::usual_python(&folder),
    };
    // As under `langgraph dev`, a graph finds its providers' keys in the environment.
    let keys = Vec::from_iter(config.server.keys.iter().flat_map(BTreeMap::values));
    let inherited = std::env::vars_os().filter(|(name, _)| {
        let (name, filled_in) = (name.to_string_lossy(), format!("${{{}}}", name.display()));
        !name.starts_with("ASYNCAGENT_") && !keys.iter().any(|key| key.contains(&filled_in))
    });
    let variables =
        inherited.chain(agent.env.iter().map(|(name, value)| (name.into(), value.into())));
    let python = variables
        .fold(Program::new(python).with_cwd(folder), |it, (name, value)| it.with_env(name, value));
    let api = Api::new(server.clone()).allow_private_webhooks(config.server.allow_private_webhooks);
    let mut project = Project::new(python).with_loopback(api.router()).on_print(terminal::log);
    project = agent.python_path.iter().fold(project, Project::with_path);
    project = agent.env_file.iter().fold(project, Project::with_env_file);
    Ok(agent.workers.map(usize::from).into_iter().fold(project, Project::with_max_workers))
}

pub async fn graphs(config: &Config, server: &Server) -> Result<BTreeMap<String, PythonGraph>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (name, agent) in config.agents.iter().filter(|(_, agent)| agent.langgraph.is_some()) {
        let AgentConfig { python, python_path, env, env_file, cwd, workers, .. } = agent;
        groups
            .entry((python, python_path, env, env_file, cwd, workers))
            .or_default()
            .push((name, agent));
    }
    let mut graphs = BTreeMap::new();
    for members in groups.into_values() {
        let mut project = project(config, members[0].1, server)?;
        for (name, agent) in &members {
            let mistake = |problem| {
                config.mistake(
                    &["agents", name, "langgraph"],
                    format!("the graph `{name}` {problem}"),
                )
            };
            let place = agent.langgraph.as_deref().and_then(|place| place.rsplit_once(':'));
            let (source, variable) = place
                .ok_or_else(|| mistake("needs a file and a variable, like \"./agent.py:graph\""))?;
            if [".ts", ".mts", ".js", ".mjs"].iter().any(|ending| source.ends_with(ending)) {
                return Err(mistake("is in JavaScript, and asyncagent runs only Python graphs"));
            }
            project = project.with_graph(*name, source, variable);
        }
        let first = members[0].0;
        let loaded = project.load().await.map_err(|error| match error {
            ProjectError::Interpreter(error) => {
                let advice = "Install Python 3.10 or later with the project's packages, and activate its environment or put it in `.venv`";
                config.mistake(&["agents", first, "python"], format!("{error}. {advice}"))
            }
            error => config.mistake(&["agents", first, "langgraph"], error),
        })?;
        for (name, graph) in loaded {
            let limit = config.agents[&name].max_concurrent.map(usize::from);
            graphs.insert(name, limit.into_iter().fold(graph, PythonGraph::with_max_concurrent));
        }
    }
    Ok(graphs)
}
