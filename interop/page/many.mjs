// More threads than the page keeps.

import assert from "node:assert/strict";
import { call } from "./mocks.mjs";
import { eventually, scene } from "./scene.mjs";

const LANES = 20;

scene("old running and waiting tasks stay listed past 20,000 threads", async ({ server, open }) => {
  const forgotten = await server.thread("Old and over");
  await server.task("slow", ["Old and running"]);
  const waiting = await server.task("worker", [call("deploy", {})], "Old and waiting");
  await eventually(async () => (await server.summary(waiting)).run.status, "waiting");
  await Promise.all(Array.from({ length: LANES }, async (_, lane) => {
    for (let n = lane; n < 20_010; n += LANES) await server.thread(`bulk ${n}.`);
  }));

  const tab = await open();
  await tab.connectionIs("Live");
  await tab.shows("#more", "20,000");
  assert.ok((await tab.find("#rows .row").count()) < 30);
  await server.task("echo", ["One more"]);
  await tab.row("One more").waitFor();
  await tab.find("#search").fill("old and");
  await tab.rowsAre(["Old and waiting", "Old and running"]);
  assert.equal(await tab.page.title(), "(1) asyncagent");
  await tab.find("#search").fill(forgotten);
  await tab.rowsAre(["Old and over"]);
});
