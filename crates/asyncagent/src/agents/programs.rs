//! Configured programs: commands, coding agents, and MCP servers with their tools.

use std::{
    collections::{BTreeMap, HashMap},
    path::Path,
};

use anyhow::Result;
use asyncagent_core::ToolSpec;
use asyncagent_mcp::{McpError, McpServer, McpTool};
use asyncagent_programs::{AcpAgent, CommandAgent, GitError, Program, Repository};
use futures::future::try_join_all;

use crate::config::{AgentConfig, Config, McpConfig, Workspace};

/// `table` and `key` are where in the configuration it is given.
fn program(
    config: &Config,
    table: &[&str],
    (key, words): (&'static str, &[String]),
    env: &BTreeMap<String, String>,
    cwd: Option<&Path>,
) -> Result<Program> {
    let mistake = |key, problem: &str| config.mistake(&[table, &[key]].concat(), problem);
    let Some((path, args)) = words.split_first().filter(|(path, _)| !path.is_empty()) else {
        return Err(mistake(
            key,
            &format!("`{key}` is empty: give the program, then its arguments"),
        ));
    };
    let folder = std::path::absolute(config.folder())?;
    let cwd = folder.join(cwd.unwrap_or(Path::new("")));
    if !cwd.is_dir() {
        return Err(mistake("cwd", &format!("there is no folder {}", cwd.display())));
    }
    let path = if path.contains('/') { folder.join(path) } else { path.into() };
    let program = Program::new(path).with_args(args).with_cwd(cwd);
    let program = env.iter().fold(program, |program, (name, value)| program.with_env(name, value));
    program.check().map_err(|error| mistake(key, &error.to_string()))?;
    Ok(program)
}

pub fn command_agent(config: &Config, name: &str, agent: &AgentConfig) -> Result<CommandAgent> {
    let words = agent.command.as_deref().unwrap_or_default();
    let program =
        program(config, &["agents", name], ("command", words), &agent.env, agent.cwd.as_deref())?;
    let command = CommandAgent::new(program).with_rerun(agent.rerun);
    Ok(agent.max_concurrent.iter().fold(command, |it, limit| it.with_max_concurrent(limit.get())))
}

pub fn acp_agent(config: &Config, name: &str, agent: &AgentConfig) -> Result<AcpAgent> {
    let words = agent.acp.as_deref().unwrap_or_default();
    let program =
        program(config, &["agents", name], ("acp", words), &agent.env, agent.cwd.as_deref())?;
    let acp = agent.acp_mode.iter().fold(AcpAgent::new(program), AcpAgent::with_mode);
    Ok(agent.max_concurrent.iter().fold(acp, |it, limit| it.with_max_concurrent(limit.get())))
}

/// The checkout that each of its tasks gets a worktree of, if they do.
pub async fn repository(
    config: &Config,
    name: &str,
    agent: &AgentConfig,
) -> Result<Option<Repository>> {
    let usual = if agent.acp.is_some() { Workspace::Worktree } else { Workspace::Shared };
    if agent.workspace.unwrap_or(usual) == Workspace::Shared {
        return Ok(None);
    }
    let mistake = |problem| config.mistake(&["agents", name, "workspace"], problem);
    let mut servers = agent.mcp.values().filter(|server| server.command.is_some());
    let cwd = match agent.model.is_some() {
        true => {
            &servers
                .next()
                .ok_or_else(|| {
                    mistake(
                        "a worktree is for an agent with an MCP server that has a `command`".into(),
                    )
                })?
                .cwd
        }
        false => &agent.cwd,
    };
    let folder =
        std::path::absolute(config.folder())?.join(cwd.as_deref().unwrap_or(Path::new("")));
    match Repository::at(folder).await {
        Err(GitError::NoRepository(_)) if agent.workspace.is_none() => Ok(None),
        found => found
            .map(Some)
            .map_err(|error| mistake(format!("its tasks can't have worktrees: {error}"))),
    }
}

async fn server_tools(
    config: &Config,
    table: [&str; 4],
    server: &McpConfig,
) -> Result<Vec<McpTool>> {
    let mistake = |error: McpError| {
        let problem = format!("the MCP server `{}` can't be used: {error}", table[3]);
        match error {
            McpError::Setting { name, .. } => {
                config.mistake(&[&table[..], &[name]].concat(), problem)
            }
            _ => config.mistake(&table, problem),
        }
    };
    let mut built = match (&server.command, &server.url) {
        (Some(words), None) if server.headers.is_empty() => McpServer::stdio(program(
            config,
            &table,
            ("command", words),
            &server.env,
            server.cwd.as_deref(),
        )?),
        (None, Some(url)) if server.env.is_empty() && server.cwd.is_none() => {
            McpServer::http(url, &server.headers).map_err(mistake)?
        }
        _ => {
            let problem =
                "an MCP server has either `command` (with `env`, `cwd`) or `url` (with `headers`)";
            return Err(config.mistake(&table, problem));
        }
    };
    built = server.tools.iter().fold(built, McpServer::with_tools);
    built = server.timeout.into_iter().fold(built, McpServer::with_timeout);
    built.connect().await.map_err(mistake)
}

/// Connects to the agent's servers, and lists their tools.
pub async fn mcp_tools(config: &Config, name: &str, agent: &AgentConfig) -> Result<Vec<McpTool>> {
    let listings = agent
        .mcp
        .iter()
        .map(|(label, server)| server_tools(config, ["agents", name, "mcp", label], server));
    let approved: Vec<_> = agent.approve.iter().map(|name| ToolSpec::portable_name(name)).collect();
    let (mut tools, mut owners) = (Vec::new(), HashMap::new());
    for (label, listed) in agent.mcp.keys().zip(try_join_all(listings).await?) {
        for tool in listed {
            if let Some(other) = owners.insert(tool.name(), label) {
                let problem = format!(
                    "`{other}` and `{label}` both have a tool `{}`: leave one out with `tools`",
                    tool.name()
                );
                return Err(config.mistake(&["agents", name, "mcp", label], problem));
            }
            tools.push(if approved.contains(&tool.name()) {
                tool.needing_approval()
            } else {
                tool
            });
        }
    }
    // A misspelt name would let the tool run with nobody asked.
    if let Some(unknown) = approved.iter().find(|name| !owners.contains_key(*name)) {
        let names: Vec<_> = tools.iter().map(McpTool::name).collect();
        let problem = format!(
            "no MCP server of this agent has a tool `{unknown}`. Its tools are: {}",
            names.join(", ")
        );
        return Err(config.mistake(&["agents", name, "approve"], problem));
    }
    Ok(tools)
}
