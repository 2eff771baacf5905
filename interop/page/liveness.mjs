// The page never shows stale data as live.

import assert from "node:assert/strict";
import { call, startProxy } from "./mocks.mjs";
import { PHONE, eventually, scene } from "./scene.mjs";

const durable = { args: ["serve"] };

scene("a phone with a task open is told when the server dies, and recovers with it", async ({ server, open }) => {
  const tab = await open(await server.task("slow", ["A long job"]), { viewport: PHONE });
  await tab.statusIs("running");
  await tab.connectionIs("Live");
  await server.kill();
  await tab.shows("#outage", "can't be reached. What you see is from");
  await tab.statusIs("was running");
  assert.ok(await tab.isInView("#outage"));
  await tab.inspect("phone-offline");
  await server.start(durable);
  await tab.statusIs("running");
  assert.ok(await tab.find("#outage").isHidden());
}, durable);

scene("a connection that falls silent is not live", async ({ server, context, open, t }) => {
  const proxy = await startProxy(server.url);
  t.after(proxy.close);
  await context.clock.install();
  const tab = await open("", proxy);
  await tab.connectionIs("Live");
  proxy.isSilent = true;
  await server.task("echo", ["Made meanwhile"]);
  await eventually(async () => {
    await context.clock.fastForward(13_000);
    return tab.find("#connection").textContent();
  }, "Offline");
  proxy.mend();
  await tab.connectionIs("Live");
  await server.task("echo", ["Made after"]);
  await tab.rowsAre(["Made after", "Made meanwhile"]);
});

scene("eight tabs all keep up, also once the first has closed", async ({ server, open }) => {
  const tabs = [];
  while (tabs.length < 8) tabs.push(await open());
  for (const tab of tabs) await tab.connectionIs("Live");
  await server.task("echo", ["First"]);
  for (const tab of tabs) await tab.rowsAre(["First"]);
  await tabs.shift().page.close();
  await server.task("echo", ["Second"]);
  for (const tab of tabs) await tab.rowsAre(["Second", "First"]);
});

scene("a refusal is shown with its reason, and not as an outage or an empty list", async ({ context, open }) => {
  const detail = "a page from another origin may not call this server";
  await context.route("**/tasks/search", (route) => route.fulfill({ status: 403, json: { detail } }));
  const tab = await open();
  await tab.connectionIs("Refused");
  await tab.shows("#outage", detail);
  assert.ok(await tab.find("#empty").isHidden());
  await context.unroute("**/tasks/search");
  await tab.shows("#empty", "No tasks yet");
});

scene("nothing is left to read once the key has changed, and a key that can't be one is named", async ({ server, open }) => {
  const tab = await open(await server.task("worker", [call("deploy", { to: "secret place" })], "A secret plan"));
  await tab.unlock("clé");
  await tab.shows("#unlock", "only printable ASCII");
  await tab.unlock("wrong");
  await tab.shows("#unlock", "didn't take that key");
  await tab.unlock("first-key");
  await tab.says("secret place");

  await server.kill();
  await server.start({ ...durable, key: "second-key" });
  await tab.connectionIs("Locked");
  assert.doesNotMatch(await tab.page.content(), /secret|deploy/);
  await tab.unlock("second-key");
  await tab.says("secret place");
}, { ...durable, key: "first-key" });

scene("threads that are deleted or pruned leave the list, in view or not", async ({ server, open }) => {
  const oldest = await server.thread("Oldest");
  for (let n = 0; n < 40; n++) await server.thread(`Newer ${n}`);
  const shown = await server.thread("Open");
  const tab = await open(shown);
  await tab.button("All 42").waitFor();
  await server.request("DELETE", `/threads/${oldest}`);
  await tab.button("All 41").waitFor();
  await server.post("/threads/prune", { older_than_seconds: 0 });
  await tab.button("All 0").waitFor();
  await tab.shows("#missing", "was deleted");
  assert.ok(await tab.find("#detail").isHidden());
});

scene("a tab in the background counts what waits in its title", async ({ server, context, open }) => {
  // A browser with no screen never hides a tab.
  await context.addInitScript(() => Object.defineProperty(document, "hidden", { value: true }));
  const tab = await open();
  await tab.connectionIs("Live");
  const id = await server.task("worker", [call("deploy", {})]);
  await eventually(() => tab.page.title(), "(1) asyncagent");
  await server.post(`/tasks/${id}/cancel`);
  await eventually(() => tab.page.title(), "asyncagent");
});

scene("times go by the server's clock", async ({ server, context, open }) => {
  await context.clock.install({ time: Date.now() + 10 * 24 * 3600_000 });
  const tab = await open(await server.task("slow", ["A long job"]));
  await tab.statusIs("running");
  assert.match(await tab.find("#fact-time dd").textContent(), /\d ?m?s$/);
});
