//! Worktrees, with a shell as the agent.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::*;

/// Runs the last line of what it is given.
const SHELL: &str =
    "[agents.sh]\ncommand = ['sh', '-c', 'eval \"$(tail -n 1)\"']\nworkspace = 'worktree'\n";

impl Served {
    async fn work(&self, script: &str) -> String {
        let id = self.launch("sh", &format!("{script}; echo done")).await;
        self.says(&id, "success").await;
        id
    }
}

#[tokio::test]
async fn a_task_starts_from_what_the_folder_holds_and_leaves_it_and_its_index_alone() {
    let project = repository(SHELL).await;
    let hook = project.path(".git/hooks/post-checkout");
    fs::write(&hook, "#!/bin/sh\nexit 1").unwrap();
    fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
    let (status, served) = (git(&project, "status --short").await, project.serve().await);
    let index = fs::read(project.path(".git/index")).unwrap();
    let script = "ls; cat edited.txt; git branch --show-current; \
        echo $ASYNCAGENT_TASK_ID > 'é id'; printf '\\0\\377' > bin; chmod +x notes.txt; rm staged.txt; git add -A";
    let id = served.launch("sh", script).await;
    let said = served.says(&id, "success").await;
    assert_says(&said, &format!("staged.txt\nuntracked.txt\nthe user's\nasyncagent/{id}"));
    assert!(!said.contains("secret.env"), "{said}");
    let task = served.ended(&id).await;
    let changes =
        json!({"added": ["bin", "é id"], "deleted": ["staged.txt"], "modified": ["notes.txt"]});
    assert_eq!(
        (&task["data"]["unapplied_changes"], &task["files"][0]["name"]),
        (&changes, &json!("changes.diff"))
    );
    assert_eq!(git(&project, "--no-optional-locks status --short").await, status);

    let diff = served.task(&["diff", &id]).await.out;
    assert!(finish(&mut project.program("git", &["apply", "--check"]), &diff).await.ok, "{diff}");
    assert!(served.task(&["apply", &id]).await.ok);
    assert_eq!(
        (read(&project, "é id").trim(), fs::read(project.path("bin")).unwrap()),
        (&*id, vec![0, 255])
    );
    assert!(!project.path("staged.txt").exists());
    assert_eq!(fs::read(project.path(".git/index")).unwrap(), index);
    assert_eq!(served.task(&["apply", &id]).await.out, "There was nothing to apply.\n");
}

#[tokio::test]
async fn three_edits_of_one_file_are_three_diffs_and_a_conflict_changes_nothing() {
    let project = repository(SHELL).await;
    let served = project.serve().await;
    let edit = |line, text| {
        format!("sed s/^{line}$/{text}/ notes.txt > new; mv new notes.txt; touch {text}")
    };
    let scripts = [edit(1, "one"), edit(20, "twenty"), edit(20, "score")];
    let ids = futures::future::join_all(scripts.iter().map(|script| served.work(script))).await;
    fs::write(project.path("notes.txt"), read(&project, "notes.txt") + "the user's\n").unwrap();
    assert!(served.task(&["apply", &ids[0]]).await.ok && served.task(&["apply", &ids[1]]).await.ok);
    let merged = read(&project, "notes.txt");
    assert!(
        merged.starts_with("one\n")
            && merged.contains("twenty")
            && merged.ends_with("the user's\n")
    );

    assert_says(&served.task(&["apply", &ids[2]]).await.err, "notes.txt, near line 20");
    assert_eq!((read(&project, "notes.txt"), project.path("score").exists()), (merged, false));
    assert_says(&served.task(&["diff", &ids[2]]).await.out, "+score");
}

#[tokio::test]
async fn apply_never_writes_over_a_file_that_git_ignores() {
    let project = repository(SHELL).await;
    let served = project.serve().await;
    for script in ["echo theirs > secret.env", "mkdir secret.env; touch secret.env/a"] {
        let id = served.work(&format!("rm .gitignore; {script}")).await;
        assert_says(&served.task(&["apply", &id]).await.err, "a file that git ignores is there");
    }
    assert_eq!(read(&project, "secret.env"), "the user's\n");

    fs::create_dir(project.path("conf")).unwrap();
    ["conf/plain", "conf/secret.env"]
        .iter()
        .for_each(|name| fs::write(project.path(name), "x").unwrap());
    let id = served.work("mv conf config; ln -s config conf").await;
    assert_says(&served.task(&["apply", &id]).await.err, "conf (a file that git ignores is there)");
    fs::remove_file(project.path("conf/secret.env")).unwrap();
    assert!(served.task(&["apply", &id]).await.ok && project.path("conf").is_symlink());
}

#[tokio::test]
async fn what_a_task_does_with_git_itself_deletes_nothing_of_the_persons() {
    let project = repository(SHELL).await;
    fs::set_permissions(project.path("notes.txt"), fs::Permissions::from_mode(0o600)).unwrap();
    let served = project.serve().await;
    for (script, applied) in [
        ("git checkout -q -b other HEAD~1; echo 31 >> notes.txt", "modified notes.txt\n"),
        ("git rm -q --cached edited.txt; echo edited.txt >> .gitignore", "modified .gitignore\n"),
    ] {
        assert_eq!(served.task(&["apply", &served.work(script).await]).await.out, applied);
    }
    assert_eq!(
        [read(&project, "edited.txt"), read(&project, "untracked.txt")],
        ["the user's\n"; 2]
    );
    assert_eq!(
        fs::metadata(project.path("notes.txt")).unwrap().permissions().mode() & 0o777,
        0o600
    );
}

#[tokio::test]
async fn a_repository_inside_blocks_nothing_and_is_named_as_left_out() {
    let project = repository(SHELL).await;
    git(&project, "init --quiet mine").await;
    let served = project.serve().await;
    let commit = "git -C b -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m x";
    let id =
        served.work(&format!("touch new; git init -q a; git init -q b; {commit}; git add b")).await;
    let changes = json!({"added": ["new"], "repositories_that_apply_leaves_out": ["b", "a"]});
    assert_eq!(served.ended(&id).await["data"]["unapplied_changes"], changes);
    assert_says(
        &served.task(&["apply", &id]).await.out,
        "added new\nNOT APPLIED: b is a repository",
    );
}

#[tokio::test]
async fn a_script_of_the_repository_runs_from_the_tasks_copy() {
    let project = repository("[agents.a]\ncommand = ['./fix']\nworkspace = 'worktree'").await;
    fs::write(project.path("fix"), "#!/bin/sh\ncd \"$(dirname \"$0\")\"; touch new").unwrap();
    fs::set_permissions(project.path("fix"), fs::Permissions::from_mode(0o755)).unwrap();
    let served = project.serve().await;
    let task = served.ended(&served.launch("a", "go").await).await;
    assert_eq!(task["data"]["unapplied_changes"], json!({"added": ["new"]}));
}

#[tokio::test]
async fn a_workspace_lasts_until_it_is_discarded_and_no_follow_up_starts_without_it() {
    let project = repository(SHELL).await;
    let mut served = project.serve().await;
    let id = served.work("echo kept > mine").await;
    served.child.kill().await.unwrap();
    let served = project.serve().await;
    served.task(&["update", &id, "cat mine"]).await;
    assert_eq!(served.says(&id, "success").await, "kept");

    let elsewhere = repository(SHELL).await;
    drop(served);
    let node = elsewhere.serve_on(project.path(".asyncagent/store.db").to_str().unwrap()).await;
    node.task(&["update", &id, "cat mine"]).await;
    assert_says(&node.says(&id, "error").await, "its workspace is not on this machine");
    drop(node);

    let served = project.serve().await;
    served.task(&["update", &id, "touch busy; sleep 600"]).await;
    assert_says(&served.task(&["discard", &id]).await.err, "still going");
    served.task(&["cancel", &id]).await;
    assert!(served.task(&["discard", &id]).await.ok);
    assert_eq!(git(&project, "worktree list").await.lines().count(), 1);
    assert_eq!(git(&project, "for-each-ref").await.lines().count(), 1);
}

#[tokio::test]
async fn a_repository_needs_no_commit_and_a_folder_that_is_none_is_refused_at_the_start() {
    let project = Project::new(format!("{SHELL}cwd = 'empty'"));
    fs::create_dir(project.path("empty")).unwrap();
    assert_says(
        &project.run(&["chat", "--agent", "sh"], "").await.err,
        "is not in a git repository",
    );
    git(&project, "init --quiet").await;
    let served = project.serve().await;
    let id = served.work("touch new").await;
    assert_eq!(served.task(&["apply", &id]).await.out, "added empty/new\n");
}

#[tokio::test]
async fn a_chat_shows_a_tasks_work_and_brings_it_in() {
    let (_model, model) = parrot_model().await;
    let project = repository(&format!(
        "{SHELL}[agents.supervisor]\n{model}\nsubagents = ['sh']\n[subagents.sh]\ndescription = 'd'\ngraph_id = 'sh'"
    ))
    .await;
    let start = json!({"description": "echo fresh > new; echo logged >&2; echo written"});
    let lines = format!(
        "call start_async_task {start}\n/result\n/file stderr.txt\n/transcript\n/diff\n/apply\n/discard\n/tokens\n"
    );
    let chat = project.run(&["chat"], &lines).await;
    assert!(chat.ok, "{}", chat.err);
    for words in [
        "\nwritten\n",
        "\nlogged\n",
        "  | > echo fresh",
        "\n+fresh\n",
        "\nadded new\n",
        "The last turn: ",
    ] {
        assert_says(&chat.out, words);
    }
    assert_eq!(read(&project, "new"), "fresh\n");
}

#[tokio::test]
#[ignore = "needs a real MCP server: cargo xtask test"]
async fn a_model_agents_tools_work_in_its_tasks_worktree() {
    let (_model, model) = parrot_model().await;
    let server =
        std::env::var("INTEROP_NODE").unwrap() + "/node_modules/.bin/mcp-server-filesystem";
    let project = repository(&format!(
        "[agents.a]\n{model}\nworkspace = 'worktree'\nmcp.files.command = ['{server}', '.']"
    ))
    .await;
    let served = project.serve().await;
    let id = served.launch("a", r#"call write_file {"path": "new.txt", "content": "fresh"}"#).await;
    assert_eq!(served.ended(&id).await["data"]["unapplied_changes"], json!({"added": ["new.txt"]}));
    assert!(!project.path("new.txt").exists());
}
