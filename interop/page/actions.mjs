// An action is done once, and does what its button says.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { call } from "./mocks.mjs";
import { eventually, scene } from "./scene.mjs";

/** The server gets the next request for a run, and the page gets no reply. */
async function loseNextReply(tab) {
  await tab.page.route(/\/runs$/, async (route) => {
    await route.fetch();
    await route.abort();
  }, { times: 1 });
}

scene("a steer keeps the step in flight, and an interrupt ends it", async ({ server, mocks, open }) => {
  const tab = await open(await server.task("worker", ["hold"]));
  const reply = await mocks.held();
  await tab.button("Steer").waitFor();
  await tab.find("#message").fill("go north");
  await tab.page.keyboard.press("Control+Enter");
  await tab.shows("#queued", "go north");
  reply.end(call("draw", {}));
  await tab.statusIs("success");
  await eventually(() => tab.find("#transcript h3").allTextContents(), ["Instruction", "Agent", "Result of draw", "Instruction", "Agent"]);
  assert.deepEqual(mocks.made, [["draw", {}]]);

  await tab.send("hold", "Send");
  await mocks.held();
  await tab.send("go south", "Interrupt");
  await tab.says("heard: go south");
  await tab.shows(".ending", "cancelled");
});

scene("what is sent again after a lost reply is done once, even by another button after a reload", async ({ server, mocks, open }) => {
  const tab = await open();
  await tab.press("New task");
  await tab.page.getByRole("combobox").selectOption("worker");
  await tab.find("#start textarea").fill("hold");
  await loseNextReply(tab);
  await tab.press("Start");
  await tab.shows("#start .problem", "No reply came");
  await tab.press("Start");
  await tab.statusIs("running");
  const [{ thread_id: id }, ...others] = await server.post("/tasks/search");
  assert.deepEqual(others, []);

  await loseNextReply(tab);
  await tab.find("#message").fill("go north");
  await tab.press("Steer");
  await tab.shows("#problem", "No reply came");
  (await mocks.held()).end("On my way.");
  await tab.says("heard: go north");
  await tab.page.reload();
  await tab.press("Send");
  await eventually(() => tab.find("#message").inputValue(), "");
  assert.deepEqual(await server.instructions(id), ["hold", "go north"]);

  await tab.send("go north", "Send");
  assert.deepEqual(await server.instructions(id), ["hold", "go north", "go north"]);
});

scene("a queued follow-up warns of what it may drop, can be removed, and tells when it drops a question", async ({ server, mocks, open }) => {
  const id = await server.task("worker", ["hold"]);
  const tab = await open(id);
  await tab.send("second thoughts", "Queue");
  await tab.send("the next job", "Queue");
  await tab.shows("#warning", "the question is dropped");
  await tab.shows("#queued", "the next job");
  await tab.inspect("queued");
  await tab.find("#queued li", "second thoughts").getByRole("button", { name: "Remove" }).click();
  await eventually(() => server.instructions(id), ["hold", "the next job"]);

  (await mocks.held()).end(call("deploy", {}));
  await tab.shows("#warning", "a follow-up dropped it");
  await tab.says("so deploy never ran");
  assert.deepEqual(mocks.made, []);
});

scene("Cancel works while a request is in flight, and that request doesn't undo it", async ({ server, open }) => {
  const id = await server.task("slow", ["first orders"]);
  const tab = await open(id);
  let release;
  const released = new Promise((resolve) => (release = resolve));
  await tab.page.route(/\/runs$/, (route) => released.then(() => route.continue()));
  await tab.find("#message").fill("new orders");
  await tab.press("Steer");
  await tab.press("Cancel task");
  await tab.statusIs("cancelled");
  release();
  await eventually(async () => (await server.request("GET", `/tasks/${id}/runs`)).map(({ status }) => status), ["cancelled", "cancelled"]);
});

scene("a supervisor can be stopped with its tasks, in a turn or idle", async ({ server, mocks, open }) => {
  const launch = (description) => call("start_async_task", { subagent_type: "slow", description });
  const id = await server.task("boss", [`${launch("One")}\n${launch("Two")}`], "Boss");
  const tab = await open(id);
  await tab.statusIs("idle");
  await tab.send("hold", "Send");
  await mocks.held();
  await tab.button("Stop it and its 2 tasks").waitFor();
  await tab.press("End its turn");
  await tab.shows(".ending", "cancelled");
  await tab.statusIs("idle");
  await eventually(() => tab.find("#rows .status").allTextContents(), ["idle", "running", "running"]);

  await tab.press("Stop it and its 2 tasks");
  await eventually(() => tab.find("#rows .status").allTextContents(), ["cancelled", "cancelled", "cancelled"]);
  await tab.find("#cancel").waitFor({ state: "hidden" });
  assert.equal((await server.summary(id)).standby, false);
});

scene("a failure can be retried, and stays in the transcript, as does a cancel", async ({ server, mocks, open }) => {
  const tab = await open(await server.task("worker", ["hold"]));
  (await mocks.held()).fail("The key has expired.");
  await tab.statusIs("error");
  await tab.press("Retry");
  (await mocks.held()).end("Better now.");
  await tab.statusIs("success");
  await tab.send("hold again", "Send");
  await mocks.held();
  await tab.press("Cancel task");
  await tab.statusIs("cancelled");
  await tab.send("last", "Send");
  await tab.says("heard: last");

  await tab.page.reload();
  const headings = ["Instruction", "The run failed", "Agent", "Instruction", "The run was cancelled", "Instruction", "Agent"];
  await eventually(() => tab.find("#transcript h3").allTextContents(), headings);
  await tab.shows(".ending", "The key has expired.");
});

const coder = {
  config: `[agents.coder]\ncommand = ["sh", "-c", "echo high > tide.txt; echo Edited."]\nworkspace = "worktree"`,
  prepare(cwd) {
    writeFileSync(join(cwd, "tide.txt"), "low\n");
    const identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"];
    for (const args of [["init"], ["add", "."], [...identity, "commit", "-m", "Start"]]) execFileSync("git", args, { cwd, stdio: "pipe" });
  },
};

scene("a coding task shows its files and its diff, and only the diff that was seen is applied", async ({ server, open }) => {
  const tab = await open(await server.task("coder", ["Raise the tide"]));
  await tab.button("Apply").waitFor();
  await tab.shows("#diff .added", "+high");
  const file = tab.find(".files li", "changes.diff");
  const [saved] = await Promise.all([tab.page.waitForEvent("download"), file.getByRole("button", { name: "Download" }).click()]);
  assert.match(readFileSync(await saved.path(), "utf8"), /-low\n\+high/);
  await tab.inspect("diff");
  await file.getByRole("button", { name: "Show" }).click();
  await tab.shows(".files .removed", "-low");

  const worktrees = join(server.folder, ".asyncagent/worktrees");
  const [worktree] = readdirSync(worktrees, { withFileTypes: true }).filter((entry) => entry.isDirectory());
  writeFileSync(join(worktrees, worktree.name, "tide.txt"), "flood\n");
  const tide = () => readFileSync(join(server.folder, "tide.txt"), "utf8");
  await tab.press("Apply");
  await tab.shows("#problem", "no longer those that you saw");
  await tab.shows("#diff .added", "+flood");
  assert.equal(tide(), "low\n");
  await tab.press("Apply");
  await tab.shows("#outcome", /./);
  await tab.shows("#diff", "Nothing is left to apply");
  assert.equal(tide(), "flood\n");

  tab.page.once("dialog", (dialog) => dialog.accept());
  await tab.press("Discard");
  await tab.shows("#outcome", "Discarded");
}, coder);
