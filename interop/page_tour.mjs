// Uses the page in a real browser: `page_tour.mjs CHROMIUM demo|served URL [FOLDER FOR PICTURES]`.

import assert from "node:assert/strict";
import axe from "axe-core";
import { chromium } from "playwright-core";

const [executablePath, tour, url, pictures] = process.argv.slice(2);
const KEY = "page-key";

const browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] });
const page = await browser.newPage({ viewport: { width: 1280, height: 640 }, deviceScaleFactor: pictures ? 1.5 : 1 });
page.setDefaultTimeout(60_000);
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("console", (line) => line.text().includes("Content Security") && faults.push(line.text()));
page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));

const row = (text) => page.getByRole("treeitem").filter({ has: page.locator(".purpose", { hasText: text }) });
const button = (name) => page.getByRole("button", { name, exact: true });
const is = (status) => page.locator(`#status[data-status=${status}]`).waitFor();
const says = (text) => page.locator("#transcript .text", { hasText: text }).first().waitFor();
const purposes = () => page.locator("#rows .purpose").allTextContents();
const rowsAre = (count) => page.waitForFunction((n) => document.querySelectorAll("#rows .row").length === n, count);

/** Checks contrast, names and roles in both schemes, and that nothing sticks out sideways. */
async function inspect(name) {
  await page.evaluate(axe.source);
  for (const colorScheme of ["dark", "light"]) {
    await page.emulateMedia({ colorScheme });
    if (pictures) await page.screenshot({ path: `${pictures}/${name}-${colorScheme}.png` });
    const { violations } = await page.evaluate(() => globalThis.axe.run());
    assert.deepEqual(violations.map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`), []);
  }
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
}

async function post(path, body) {
  const response = await fetch(url + path, { method: "POST", headers: { "x-api-key": KEY }, body: JSON.stringify(body) });
  assert.ok(response.ok);
  return response.json();
}

async function start(graph, text) {
  await button("New task").click();
  await page.getByRole("combobox").selectOption(graph);
  await page.locator("#start textarea").fill(text);
  await button("Start").click();
  await page.locator("#title", { hasText: text }).waitFor();
}

async function write(text, action) {
  await button(action).waitFor();
  await page.getByLabel("Message").fill(text);
  await button(action).click();
}

async function demo() {
  await row("Publish the primes").filter({ hasText: "waiting" }).waitFor();
  assert.deepEqual(await page.getByRole("treeitem").evaluateAll((rows) => rows.map((each) => each.ariaLevel)), ["1", "2", "2", "2", "2"]);
  const bar = (text) => row(text).last().locator(".bar").boundingBox();
  const [primes, search, publish] = [await bar("Count the primes"), await bar("odd perfect"), await bar("Publish the")];
  assert.ok(search.x < primes.x + primes.width && primes.x + primes.width <= publish.x + 4);

  await page.getByRole("button", { name: "Cancelled" }).click();
  await rowsAre(2);
  await page.getByRole("button", { name: "All" }).click();
  await page.keyboard.press("/");
  await page.keyboard.type("PUBLISHER");
  await rowsAre(2);
  await page.getByLabel("Search tasks").clear();
  for (const key of ["ArrowDown", "Home", "ArrowLeft"]) await page.keyboard.press(key);
  await rowsAre(1);
  for (const key of ["ArrowRight", "End", "Enter"]) await page.keyboard.press(key);
  await says("The page is ready.");
  await inspect("desktop");

  await page.setViewportSize({ width: 375, height: 720 });
  await inspect("phone-task");
  await button("Approve publish").click();
  await says("You approved.");
  await is("success");
  await page.keyboard.press("Escape");
  await row("Publish the primes").waitFor();
  await inspect("phone");

  await row("Publish the primes").click();
  await write("Once more.", "Send");
  await write("Too risky.", "Refuse");
  await says("They said: No. Too risky.");
  await page.setViewportSize({ width: 1280, height: 640 });
  await page.getByRole("treeitem").first().click();
  await page.locator("#transcript details").first().waitFor();
  await inspect("supervisor");
  await page.goto(`${url}/#task=unknown`);
  await page.getByText("was deleted").waitFor();
}

async function served() {
  for (const key of ["wrong", KEY]) {
    await page.getByLabel("ASYNCAGENT_API_KEY").fill(key);
    await button("Open").click();
    if (key !== KEY) await page.getByText("didn't take that key").waitFor();
  }
  await page.getByText("No tasks yet").waitFor();

  const markup = `<img src=x onerror="document.title='run'"><b>bold</b> &amp;`;
  await start("echo", markup);
  await is("success");
  await page.locator("#transcript li").nth(1).waitFor();
  assert.deepEqual([await purposes(), await page.locator("#transcript .text").allTextContents()], [[markup], [markup, markup]]);
  assert.equal(await page.locator("main img, #transcript b, #rows b").count(), 0);

  await start("boss", 'call start_async_task {"description": "first orders"}');
  await page.locator("[aria-level='2']").click();
  await is("running");
  await write("new orders", "Steer now");
  await says("new orders");
  await write("later orders", "Queue");
  await page.locator("#queued", { hasText: "later orders" }).waitFor();
  await button("Cancel task").click();
  await is("cancelled");
  await row("call start_async_task").click();
  await page.getByRole("link", { name: "slow · cancelled" }).click();
  await says("new orders");

  await start("boss", 'call ask_person {"question": "Which colour?"}');
  await page.locator("#asked", { hasText: "Which colour?" }).waitFor();
  await write("teal", "Answer");
  await says("heard: teal");
  await page.locator("#facts div", { hasText: "Tokens24" }).waitFor();

  const messages = Array.from({ length: 120 }, (_, n) => `line ${n}.`);
  const long = await post("/runs", { assistant_id: "echo", input: { messages } });
  await page.goto(`${url}/#task=${long.thread_id}`);
  await says("line 119.");
  await button("Show earlier messages").click();
  await says("line 30.");

  await Promise.all(Array.from({ length: 20 }, async (_, lane) => {
    for (let n = lane; n < 10_000; n += 20) await post("/threads", { metadata: { description: `bulk ${n}.` } });
  }));
  await page.reload();
  await page.getByRole("button", { name: /All\s*10.?005/ }).waitFor();
  assert.ok((await purposes()).length < 30);
  await page.getByLabel("Search tasks").fill("bulk 4321.");
  await rowsAre(1);
}

await page.goto(url);
await { demo, served }[tour]();
assert.deepEqual(faults, []);
await browser.close();
console.log("ok");
