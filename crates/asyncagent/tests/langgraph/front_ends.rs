//! LangChain's clients for browsers and for graphs.

use super::*;

#[tokio::test]
#[ignore = "needs Python, Node.js and Chromium: cargo xtask test"]
async fn use_stream_and_remote_graph_work() {
    let (project, port, (_model, model)) = (project(), free_port(), parrot_model().await);
    let config = format!(
        "[server]\nallow_origins = ['http://127.0.0.1:{port}']\n\
         [agents.deep]\nlanggraph = './agents.py:deep'\n[agents.trouble]\nlanggraph = './flows.py:trouble'\n\
         [agents.boss]\n{model}\nsubagents = ['trouble']\n\
         [subagents.trouble]\ndescription = 'Waits.'\ngraph_id = 'trouble'"
    );
    fs::write(project.path("asyncagent.toml"), config).unwrap();
    let mut serve = project.command(&["serve", "--listen", "127.0.0.1:0"]);
    let served = Served::start(serve.env("ASYNCAGENT_API_KEY", "secret")).await;
    project.with_node_files(&["front_end/app.jsx", "front_end/tour.mjs"]);
    project.node(&["tour.mjs", &served.api.url, &port.to_string(), "secret", "gate"]).await;

    let script = "import sys; from langgraph.pregel.remote import RemoteGraph as R; import uuid\n\
        graph, config = R('boss', url=sys.argv[1], api_key='secret'), {'configurable': {'thread_id': str(uuid.uuid4())}}\n\
        graph.invoke({'messages': ['Hello']}, config | {'recursion_limit': 5})\n\
        print(graph.get_state(config).values['messages'][-1]['content'], list(graph.get_graph().nodes))\n\
        graph.invoke({'messages': ['call list_async_tasks {}']}, config | {'recursion_limit': 2})";
    let done = finish(&mut project.program(&python(), &["-c", script, &served.api.url]), "").await;
    assert_eq!(done.out, "heard: Hello ['__start__', 'model', '__end__']\n", "{}", done.err);
    assert_says(&done.err, "`recursion_limit` of 2 steps is reached");
}
