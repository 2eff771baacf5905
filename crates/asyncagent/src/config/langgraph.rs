//! A project's `langgraph.json`, as a configuration.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use asyncagent_core::JsonMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Config, document::Document};
use crate::terminal::{parse_json, warn};

/// These say how to build an image, which `langgraph dev` doesn't do either.
const FOR_BUILDS: &str = "$schema api_version base_image dockerfile_lines image_distro keep_pkg_tools node_version pip_config_file pip_installer python_version source";

#[derive(Deserialize)]
struct Project {
    graphs: BTreeMap<String, Value>,
    #[serde(default)]
    dependencies: Vec<String>,
    #[serde(default)]
    env: Value,
    #[serde(flatten)]
    rest: JsonMap,
}

/// Fails on the first key that asks for anything.
fn refuse(rest: &Value, prefix: &str) -> Result<()> {
    let asks = |value: &Value| ![json!(null), json!(false), json!({}), json!([])].contains(value);
    let mut keys = rest.as_object().into_iter().flatten();
    let Some((key, _)) = keys.find(|(_, value)| asks(value)) else { return Ok(()) };
    let what = match key.as_str() {
        "auth" => " (custom authentication; see `[server.keys]` and `[server.jwt]`)",
        "app" => " (custom routes)",
        "store" => " (the key-value store)",
        _ => "",
    };
    bail!(
        "`{prefix}{key}`{what} is not supported by asyncagent: remove it, or keep this project on LangGraph Server"
    )
}

fn take(object: &mut Value, key: &str) -> Value {
    object.as_object_mut().and_then(|fields| fields.remove(key)).unwrap_or_default()
}

fn translate(bytes: &[u8], folder: &Path) -> Result<Config> {
    let mut project: Project =
        serde_json::from_value(parse_json(bytes).map_err(|it| anyhow!(it))?)?;
    project.rest.retain(|key, _| !FOR_BUILDS.split(' ').any(|it| it == key));
    let mut rest = Value::from(project.rest);
    let mut http = take(&mut rest, "http");
    let mut cors = take(&mut http, "cors");
    let origins = take(&mut cors, "allow_origins");
    // An origin that is allowed may use any of these.
    for key in ["allow_methods", "allow_headers", "allow_credentials", "max_age"] {
        take(&mut cors, key);
    }
    for (rest, prefix) in [(&rest, ""), (&http, "http."), (&cors, "http.cors.")] {
        refuse(rest, prefix)?;
    }
    let is_local = |dependency: &&String| folder.join(dependency).is_dir();
    let mut common =
        json!({"python_path": Vec::from_iter(project.dependencies.iter().filter(is_local))});
    match project.env {
        Value::String(file) if !folder.join(&file).exists() => {
            warn(&format!("warning: there is no {file}"))
        }
        Value::String(file) => common["env_file"] = file.into(),
        Value::Null => {}
        Value::Object(variables) => common["env"] = variables.into(),
        _ => bail!("`env` must be the name of a file, or an object of variables"),
    }
    let mut agents = JsonMap::new();
    for (name, graph) in project.graphs {
        let place = graph.get("path").unwrap_or(&graph).as_str();
        common["langgraph"] = place
            .with_context(|| format!("the graph `{name}` needs a path, like \"./agent.py:graph\""))?
            .into();
        agents.insert(name, common.clone());
    }
    if agents.is_empty() {
        bail!("`graphs` is empty");
    }
    let origins = if origins.is_null() { json!([]) } else { origins };
    Ok(serde_json::from_value(json!({"agents": agents, "server": {"allow_origins": origins}}))?)
}

impl Config {
    pub(super) fn of_langgraph_project(path: &Path) -> Result<Self> {
        let bytes =
            std::fs::read(path).with_context(|| format!("{} can't be read", path.display()))?;
        let document = Document::only_named(path);
        let config =
            translate(&bytes, document.folder()).map_err(|error| document.mistake(&[], error))?;
        Ok(Self { document, ..config })
    }
}
