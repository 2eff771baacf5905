// An answer is for the question that the person saw, and says all that they meant.

import assert from "node:assert/strict";
import { call } from "./mocks.mjs";
import { PHONE, eventually, scene } from "./scene.mjs";

const twoCalls = [...Array.from({ length: 30 }, (_, n) => `line ${n}`), `${call("convert", { to: "km" })}\n${call("deploy", { to: "production" })}`];

scene("a question that another tab has answered doesn't give its buttons to the next", async ({ server, mocks, open }) => {
  const id = await server.task("worker", twoCalls);
  const [first, second] = [await open(id), await open(id)];
  await second.says("line 29");
  await second.find("#scroll").evaluate((scroll) => (scroll.scrollTop = 0));
  assert.ok((await second.isInView("#asked .call")) && (await second.isInView("#approve")));

  await first.press("Approve convert");
  await first.button("Approve deploy").waitFor();
  await second.button("Show the next question").waitFor();
  await second.shows("#question", "no longer open");
  assert.ok(await second.button("Approve convert").isDisabled());
  assert.deepEqual(mocks.made, [["convert", { to: "km" }]]);

  await second.press("Show the next question");
  await second.shows("#asked", "production");
  await second.press("Approve deploy");
  await second.statusIs("success");
  assert.deepEqual(mocks.made.map(([name]) => name), ["convert", "deploy"]);
});

scene("a tab that hasn't heard of the next question can't approve it", async ({ server, mocks, open }) => {
  const id = await server.task("worker", twoCalls);
  const [first, second] = [await open(id), await open(id)];
  await second.button("Approve convert").waitFor();
  await second.page.route("**/tasks/search", (route) => route.abort());
  await first.press("Approve convert");
  await first.button("Approve deploy").waitFor();
  await second.press("Approve convert");
  await second.shows("#problem", "409");
  assert.equal(mocks.made.length, 1);
});

scene("a double click refuses one call", async ({ server, mocks, open }) => {
  const tab = await open(await server.task("worker", twoCalls));
  await tab.press("Refuse");
  await tab.button("Approve deploy").waitFor();
  // However late the second half comes, the browser counts it as one.
  await tab.button("Refuse").click({ trial: true });
  await tab.page.mouse.down({ clickCount: 2 });
  await tab.page.mouse.up({ clickCount: 2 });
  await tab.press("Approve deploy");
  await tab.statusIs("success");
  assert.deepEqual(mocks.made, [["deploy", { to: "production" }]]);
});

scene("a draft neither hides a question's buttons nor drops it", async ({ server, mocks, open }) => {
  const id = await server.task("worker", ["hold"]);
  const tab = await open(id, { viewport: PHONE });
  await tab.find("#message").fill("half a thought");
  (await mocks.held()).end(twoCalls.at(-1));
  await tab.shows("#hint", "drops the question");
  await tab.page.keyboard.press("Control+Enter");
  await tab.button("Refuse").click({ trial: true });
  await tab.inspect("phone-draft");
  await tab.press("Approve convert");
  await tab.shows("#asked", "production");
  await tab.button("Approve deploy").waitFor();
  assert.deepEqual(await server.instructions(id), ["hold"]);

  await tab.press("Drop the question and send");
  await tab.says("heard: half a thought");
  await tab.says("so deploy never ran");
  assert.deepEqual(mocks.made.map(([name]) => name), ["convert"]);
});

scene("words are never thrown away, and only an approval is taken for one", async ({ server, mocks, open }) => {
  const tab = await open(await server.task("worker", [call("convert", { to: "km" })]));
  await tab.find("#words").fill("yes, but only for distances");
  await tab.shows("#hindrance", "can't carry words");
  await tab.button("Refuse").click({ trial: true });
  assert.ok(await tab.button("Approve convert").isDisabled());
  await tab.press("Refuse");
  await tab.says("They said: yes, but only for distances");
  assert.deepEqual(mocks.made, []);

  await tab.send(call("ask_person", { question: "Is it **raining**? (yes or no)" }), "Send");
  await tab.shows("#asked strong", "raining");
  assert.ok(await tab.find("#approve").isHidden());
  await tab.find("#words").fill("only a little");
  await tab.press("Answer");
  await tab.says("heard: only a little");
});

scene("a long call reads as it was written, and can be edited before it is approved", async ({ server, mocks, open }) => {
  const script = Array.from({ length: 300 }, (_, n) => `echo "step ${n}"`).join("\n");
  const id = await server.task("worker", [call("deploy", { script, copies: 3, order: 0 }).replace('"order":0', '"order":9007199254740993')], "Deploy");
  const tab = await open(id);
  await eventually(async () => (await tab.find("#asked dd").allTextContents()).sort(), ["3", "9007199254740993", script]);
  await tab.shows("#hindrance", "Scroll through all of it");
  assert.ok((await tab.isInView("#approve")) && (await tab.find("#approve").isDisabled()));

  await tab.press("Edit");
  await tab.page.getByLabel("script", { exact: true }).fill('echo "one"\necho "two"');
  await tab.page.getByLabel("copies, as JSON").fill("two");
  await tab.shows("#hindrance", "copies isn't valid JSON");
  await tab.page.getByLabel("copies, as JSON").fill("2");
  await tab.page.reload();
  await tab.scrollThroughQuestion();
  await tab.button("Approve deploy as edited").click({ trial: true });
  await tab.inspect("edit");
  await tab.press("Approve deploy as edited");
  await tab.says(/the call was made with.*9007199254740993/);
  const [[, args]] = mocks.made;
  assert.deepEqual([args.script, args.copies], ['echo "one"\necho "two"', 2]);
});

scene("several calls are approved only once all have been on screen, and each has its own decision", async ({ server, open }) => {
  const tab = await open();
  // Only LangChain's middleware asks about several at once, so the summary is given such calls.
  const calls = [
    { name: "write", args: { text: "line\n".repeat(200) }, allowed_decisions: ["approve", "reject"] },
    { name: "erase", args: { path: "all" }, allowed_decisions: ["approve", "reject"] },
  ];
  await tab.page.route("**/tasks/search", async (route) => {
    const summaries = await server.post("/tasks/search", route.request().postDataJSON());
    for (const { run } of summaries) run.approval &&= { calls };
    await route.fulfill({ json: summaries });
  });
  await server.task("worker", [call("convert", {})], "Two at once");
  await tab.row("Two at once").click();
  await tab.shows("#hindrance", "Scroll through all of it");
  assert.ok(await tab.button("Approve 2 calls").isDisabled());
  assert.equal(await tab.button("Edit").count(), 0);
  await tab.scrollThroughQuestion();
  await tab.page.getByLabel("erase").uncheck();
  await tab.find("#words").fill("Keep it.");
  const [sent] = await Promise.all([tab.page.waitForRequest("**/threads/*/runs"), tab.press("Approve 1 of 2 calls")]);
  assert.deepEqual(Object.values(sent.postDataJSON().command.resume), [[{ type: "approve" }, { type: "reject", message: "Keep it." }]]);
  await tab.page.unrouteAll({ behavior: "wait" });
});

scene("one view lists all that waits for a person, and notes and questions to a supervisor are shown as such", async ({ server, open }) => {
  const parent = await server.thread("The supervisor");
  const under = { parent_thread_id: parent };
  const tab = await open();
  await server.task("worker", [call("deploy", { to: "production" })], "Ship it", under);
  await tab.shows("#rows small", "approve deploy?");
  await server.task("worker", [call("ask_person", { question: "Which colour?" })], "Paint it");
  const asks = `${call("tell_supervisor", { message: "The sources differ." })}\n${call("ask_supervisor", { question: "Who is it for?" })}`;
  await server.task("worker", [asks], "Write it", under);
  await tab.row("Write it").click();
  await tab.shows("#transcript .note", "The sources differ.");
  await tab.shows("#question", "Waiting for its supervisor");

  await tab.row("The supervisor").locator(".twisty").click();
  await tab.find("#search").fill("paint");
  await tab.press("Needs you 2");
  await tab.rowsAre(["Ship it", "Paint it"]);
  assert.equal(await tab.page.title(), "(2) asyncagent");
  await tab.inspect("needs-you");
  await tab.find("#words").fill("Sailors");
  await tab.press("Answer");
  await tab.says("heard: Sailors");
});

scene("a steer from a tab that hasn't heard of a question doesn't drop it", async ({ server, mocks, open }) => {
  const id = await server.task("worker", ["hold"]);
  const [tab, reply] = [await open(id), await mocks.held()];
  await tab.button("Steer").waitFor();
  await tab.page.route("**/tasks/search", (route) => route.abort());
  reply.end(call("deploy", { to: "production" }));
  const status = async () => (await server.request("GET", `/tasks/${id}/runs`)).map((run) => run.status);
  await eventually(status, ["waiting"]);
  await tab.find("#message").fill("go north");
  await tab.press("Steer");
  await tab.shows("#problem", "has just asked a question");
  assert.deepEqual(await status(), ["waiting"]);
});
