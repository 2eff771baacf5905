// `useStream` in a browser on another origin, and `RemoteGraph`: tour.mjs API PORT KEY GATE
import assert from "node:assert/strict";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { RemoteGraph } from "@langchain/langgraph/remote";
import { build } from "esbuild";
import { chromium } from "playwright-core";

const [api, port, key, gate] = process.argv.slice(2);
const built = await build({ entryPoints: ["app.jsx"], bundle: true, write: false, jsx: "automatic" });
const site = createServer((request, response) => {
  const isScript = request.url === "/app.js";
  response.setHeader("content-type", `text/${isScript ? "javascript" : "html"}; charset=utf-8`);
  response.end(isScript ? built.outputFiles[0].text : '<div></div><script src="/app.js"></script>');
});
await once(site.listen(Number(port), "127.0.0.1"), "listening");
const browser = await chromium.launch({ executablePath: process.env.INTEROP_CHROMIUM });

async function open(graph, more = {}, host = "127.0.0.1") {
  const page = await browser.newPage();
  await page.goto(`http://${host}:${port}/?${new URLSearchParams({ api, graph, key, ...more })}`);
  await page.waitForSelector("main", { state: "attached" });
  return page;
}
const say = (page, content) =>
  page.evaluate((text) => void window.stream.submit({ messages: [{ type: "human", content: text }] }), content);
const reply = (page, text) => page.locator("[data-loading=false] .ai", { hasText: text }).waitFor();
const texts = (page) => page.locator("p").allTextContents();

const deep = await open("deep");
const plan = JSON.stringify([[["deploy", { to: "prod" }]]]);
await say(deep, plan);
assert.match(await deep.locator("aside").textContent(), /"deploy"/);
await deep.evaluate(() => window.stream.respond({ decisions: [{ type: "approve" }] }));
await reply(deep, "Done: deployed to prod");
await say(deep, "Thanks a lot.");
await reply(deep, "Done: Thanks a lot.");
const result = "deployed to prod for none";
const whole = [plan, "Let me look.", result, `Done: ${result}`, "Thanks a lot.", "Done: Thanks a lot."];
assert.deepEqual(await texts(deep), whole);
assert.equal(await deep.locator("aside").count(), 0);
const calls = await deep.evaluate(() => window.stream.toolCalls.map((call) => [call.name, call.status]));
assert.deepEqual(calls, [["deploy", "finished"]]);
const again = await open("deep", { thread: await deep.evaluate(() => window.stream.threadId) });
await reply(again, "Done: Thanks a lot.");
assert.deepEqual(await texts(again), whole);

const failing = await open("trouble");
await say(failing, "fail");
assert.match(await failing.locator("footer").textContent(), /no such town/);

// A wake shows in the page that began the task, and in one that was opened meanwhile.
const boss = await open("boss");
await say(boss, `call start_async_task ${JSON.stringify({ subagent_type: "trouble", description: `wait ${gate}` })}`);
await reply(boss, "heard:");
const later = await open("boss", { thread: await boss.evaluate(() => window.stream.threadId) });
await reply(later, "heard:");
writeFileSync(gate, "");
await Promise.all([boss, later].map((page) => reply(page, "wait is done")));
assert.deepEqual(await texts(later), await texts(boss));

const stranger = await open("deep", {}, "localhost");
const asked = (url) => fetch(`${url}/info`).then((it) => it.status, () => "blocked");
assert.equal(await stranger.evaluate(asked, api), "blocked");
assert.equal(await deep.evaluate(asked, api), 401);

for (const [graphId, node] of [["deep", "tools"], ["boss", "model"]]) {
  const remote = new RemoteGraph({ graphId, url: api, apiKey: key });
  const config = { configurable: { thread_id: crypto.randomUUID() }, recursionLimit: 20 };
  const { messages } = await remote.invoke({ messages: [{ role: "user", content: "Hello" }] }, config);
  assert.match(messages.at(-1).content, /: Hello$/);
  assert.equal((await remote.getState(config)).values.messages.length, 2);
  assert.ok(node in (await remote.getGraphAsync()).nodes);
}
await browser.close();
site.close();
