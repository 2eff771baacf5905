// Work can be read and found.

import assert from "node:assert/strict";
import { PNG, call } from "./mocks.mjs";
import { DESKTOP, PHONE, eventually, scene } from "./scene.mjs";

scene("the demo is shown as a tree, and approved by keyboard and on a phone", async ({ open }) => {
  const tab = await open("", { viewport: DESKTOP });
  const { page } = tab;
  await tab.row("Publish the primes").filter({ hasText: "waiting" }).waitFor();
  await eventually(() => page.getByRole("treeitem").evaluateAll((rows) => rows.map((row) => row.ariaLevel)), ["1", "2", "2", "2", "2"]);
  const bar = (text) => tab.row(text).last().locator(".span").boundingBox();
  const [primes, search, publish] = [await bar("Count the primes"), await bar("odd perfect"), await bar("Publish the")];
  assert.ok(search.x < primes.x + primes.width && primes.x + primes.width <= publish.x + 4);

  const rowCount = () => page.getByRole("treeitem").count();
  await tab.press("Cancelled 1");
  await eventually(rowCount, 2);
  await tab.press("All 5");
  await page.keyboard.press("/");
  for (const key of ["ArrowDown", "Home", "ArrowLeft"]) await page.keyboard.press(key);
  await eventually(rowCount, 1);
  for (const key of ["ArrowRight", "End", "Enter"]) await page.keyboard.press(key);
  await tab.says("The page is ready.");
  await tab.button("Refuse").click({ trial: true });
  await page.mouse.move(0, 0);
  await tab.inspect("desktop");

  await page.setViewportSize(PHONE);
  await tab.inspect("phone-task");
  await tab.press("Approve publish");
  await tab.says("You approved.");
  await page.keyboard.press("Escape");
  await tab.row("Publish the primes").waitFor();
  await tab.inspect("phone");
}, { args: ["demo", "--serve"] });

scene("Markdown and inline images are shown, and nothing in them runs or is loaded", async ({ server, open }) => {
  const markup = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`;
  const elsewhere = `${server.url}/elsewhere.png`;
  const report = [
    "# Tides",
    "They are **high** &amp; `<rising>`.",
    "| Port | Metres |\n|---|--:|\n| Brest | 5.0 |",
    "- [x] measured\n- twice",
    "```sh\necho '&amp;'\n```",
    `![inline](data:image/png;base64,${PNG}) ![remote](${elsewhere}) ![vector](data:image/svg+xml;base64,PHN2Zy8+)`,
    "[script](javascript:alert(1)) [hidden](java&#115;cript:alert(1)) [near](/threads)",
    markup,
  ].join("\n\n");
  const tab = await open(await server.task("echo", [report], markup));
  await tab.shows(".markdown h4", "Tides");
  const texts = (selector) => tab.find(`#transcript .markdown ${selector}`).allTextContents();
  assert.deepEqual(await texts(":is(strong, code, td, li, pre)"), ["high", "<rising>", "Brest", "5.0", "☑ measured", "twice", "echo '&amp;'"]);
  assert.equal((await texts("p"))[0], "They are high & <rising>.");
  assert.deepEqual(await tab.find("main a").evaluateAll((links) => links.map(({ href }) => href)), [elsewhere]);
  await eventually(() => tab.find("main img").evaluateAll((images) => images.map(({ alt, naturalWidth }) => [alt, naturalWidth])), [["inline", 1]]);
  assert.deepEqual([(await texts("> div")).at(-1), await tab.find("#title").textContent(), await tab.page.title()], [markup, markup, "asyncagent"]);

  const width = async () => (await tab.find("#detail").boundingBox()).width;
  await tab.find("#divider").hover();
  await tab.page.mouse.down();
  await tab.page.mouse.move(500, 300);
  await tab.page.mouse.up();
  await tab.page.reload();
  await tab.shows(".markdown h4", "Tides");
  const widened = await width();
  assert.ok(widened > 700);
  await tab.inspect("markdown");
  await tab.find("#divider").press("ArrowRight");
  assert.ok((await width()) < widened);
});

scene("a text that would take minutes to parse is shown as it is", async ({ server, open }) => {
  const knotted = "_a *".repeat(24_000);
  const tab = await open(await server.task("echo", [knotted], "Knotted"));
  assert.equal(await tab.find("#transcript .markdown").textContent(), knotted);
});

scene("a tool's image, a result's data and a tree's tokens are shown", async ({ server, open }) => {
  const id = await server.task("typed", ['{"port": "Brest", "metres": 5.5}'], "Tide");
  await server.task("worker", [call("draw", {})], "Chart", { parent_thread_id: id });
  const tab = await open(id);
  await eventually(async () => (await tab.find("#result dd").allTextContents()).sort(), ["5.5", "Brest"]);
  await eventually(() => tab.find("#fact-tokens dd, #fact-tree dd").allTextContents(), ["12", "36"]);
  await eventually(() => tab.find("#rows .tokens").allTextContents(), ["36", "24"]);
  await tab.row("Chart").click();
  await eventually(() => tab.find("#transcript img").evaluate((image) => image.naturalWidth), 1);
});

scene("a wake and a streaming reply leave the reader where they are", async ({ server, mocks, open }) => {
  const lines = Array.from({ length: 120 }, (_, n) => `line ${n}.`);
  const id = await server.task("boss", [...lines, call("start_async_task", { subagent_type: "worker", description: "hold" })]);
  const tab = await open(id);
  await tab.statusIs("idle");
  await tab.press("Show earlier messages");
  const line = tab.find("#transcript li", "line 30.");
  await line.scrollIntoViewIfNeeded();
  const marked = await line.elementHandle();
  const place = await marked.boundingBox();
  (await mocks.held()).end("Finished.");
  await tab.statusIs("success");
  await tab.says("worker · success");
  assert.deepEqual(await marked.boundingBox(), place);
  await tab.inspect("supervisor");

  await tab.send("hold", "Send");
  const reply = await mocks.held();
  reply.write(`The **start**.\n\n${"A paragraph in the middle of it.\n\n".repeat(300)}`);
  const start = tab.find("#scroll strong", "start");
  await start.scrollIntoViewIfNeeded();
  const { y } = await start.boundingBox();
  reply.write("Some more.\n\n");
  await tab.shows("#draft", "Some more.");
  assert.equal((await start.boundingBox()).y, y);
  reply.end("The end.");
  await tab.says("The end.");
  assert.ok(Math.abs((await start.boundingBox()).y - y) < 2);

  await tab.find("#scroll").evaluate((scroll) => (scroll.scrollTop = scroll.scrollHeight));
  await tab.send("A reader at the end follows along.", "Send");
  await tab.says("heard: A reader");
  await eventually(() => tab.isInView("#transcript li:last-child .markdown > :last-child"));
});

scene("search finds what is folded or accented, and no id by chance", async ({ server, open }) => {
  const parent = await server.thread("Supervisor");
  await server.thread("Café opening", { parent_thread_id: parent });
  await server.thread("Task 77");
  await server.thread("Task 5", {}, "77cafe77-7777-4777-8777-777777777777");
  const tab = await open();
  await tab.row("Supervisor").locator(".twisty").click();
  await tab.rowsAre(["Task 5", "Task 77", "Supervisor"]);
  for (const [search, found] of [["cafe", ["Supervisor", "Café opening"]], ["Task 77", ["Task 77"]], ["77cafe77", ["Task 5"]]]) {
    await tab.find("#search").fill(search);
    await tab.rowsAre(found);
  }
  await tab.find("#search").clear();
  await tab.rowsAre(["Task 5", "Task 77", "Supervisor"]);
});

scene("a reload keeps the search, the row and the draft, and the cursor stays on screen", async ({ server, open }) => {
  await server.task("echo", ["Job at the bottom"]);
  for (let n = 0; n < 60; n++) await server.thread(`Job ${n}`);
  const tab = await open();
  const { page } = tab;
  await tab.button("All 61").waitFor();
  await tab.find("#search").fill("job");
  for (const key of ["ArrowDown", "End", "Enter"]) await page.keyboard.press(key);
  await tab.find("#message").fill("half a thought");
  await page.reload();
  await tab.shows("#title", "Job at the bottom");
  await tab.connectionIs("Live");
  await eventually(() => tab.isInView(".row[aria-selected=true]"));
  assert.deepEqual([await tab.find("#search").inputValue(), await tab.find("#message").inputValue()], ["job", "half a thought"]);

  await page.keyboard.press("Escape");
  await tab.find("#list").evaluate((list) => (list.scrollTop = 0));
  await tab.row("Job 59").waitFor();
  assert.ok(await tab.isInView(".current"));
  const current = await tab.find(".current .purpose").textContent();
  for (let n = 0; n < 20; n++) await server.task("echo", [`Job that is new ${n}`]);
  await tab.button("All 81").waitFor();
  assert.deepEqual([await tab.find(".current .purpose").textContent(), await tab.isInView(".current")], [current, true]);
});

scene("a task has its owner, and is never shown under another's", async ({ server, open }) => {
  const make = async (key, metadata) => (await server.post("/threads", { metadata }, key)).thread_id;
  const parent = await make("alice-key", { description: "Hers" });
  await make("alice-key", { description: "Under hers", parent_thread_id: parent });
  await make("bob-key", { description: "His", parent_thread_id: parent });
  const tab = await open(parent);
  await tab.unlock("operator-key");
  await tab.rowsAre(["His", "Hers", "Under hers"]);
  assert.deepEqual(await tab.page.getByRole("treeitem").evaluateAll((rows) => rows.map((row) => row.ariaLevel)), ["1", "1", "2"]);
  assert.deepEqual(await tab.find("#rows small").allTextContents(), ["bob", "alice · 1 task", "alice"]);
  await tab.shows("#fact-owner", "alice");
}, { key: "operator-key", config: `[server.keys]\nalice = "alice-key"\nbob = "bob-key"` });
