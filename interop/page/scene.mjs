// What the page's tests share. Run a file of them as `node FILE BINARY`, with `INTEROP_CHROMIUM` set.
// `PAGE_PICTURES` names a folder for screenshots.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import axe from "axe-core";
import { chromium } from "playwright-core";
import { startMocks } from "./mocks.mjs";
import { Server } from "./server.mjs";

const { INTEROP_CHROMIUM: executablePath, PAGE_PICTURES: pictures } = process.env;
const PATIENCE = 60_000;

export const DESKTOP = { width: 1280, height: 720 };
export const PHONE = { width: 375, height: 720 };

const agents = (mocks) => `
  [agents.boss]
  model = "openai:m"
  base_url = "${mocks}/v1"
  subagents = ["slow", "worker"]
  [agents.worker]
  model = "openai:m"
  base_url = "${mocks}/v1"
  ask_person = true
  message_supervisor = true
  approve = ["convert", "deploy"]
  mcp.tools.url = "${mocks}/mcp"
  [agents.typed]
  model = "openai:m"
  base_url = "${mocks}/v1"
  output_schema = { type = "object" }
  [agents.echo]
  echo = {}
  [agents.slow]
  echo = { delay = "1h" }
  [subagents.slow]
  description = "Takes an hour."
  graph_id = "slow"
  [subagents.worker]
  description = "Has tools."
  graph_id = "worker"
`;

/** Waits until `read` gives what is expected. */
export async function eventually(read, expected = true) {
  for (const deadline = Date.now() + PATIENCE; ; await pause(25)) {
    try {
      return assert.deepEqual(await read(), expected);
    } catch (error) {
      if (Date.now() > deadline) throw error;
    }
  }
}

/** A tab, in the words that the tests use for it. */
class Tab {
  constructor(page) {
    this.page = page;
  }

  find = (selector, hasText) => this.page.locator(selector, { hasText });
  shows = (selector, text) => this.find(selector, text).first().waitFor();
  button = (name) => this.page.getByRole("button", { name, exact: true });
  press = (name) => this.button(name).click();
  row = (purpose) => this.page.getByRole("treeitem").filter({ has: this.find(".purpose", purpose) });
  rowsAre = (purposes) => eventually(() => this.find("#rows .purpose").allTextContents(), purposes);
  statusIs = (status) => eventually(() => this.find("#status").textContent(), status);
  connectionIs = (state) => eventually(() => this.find("#connection").textContent(), state);
  says = (text) => this.shows("#transcript > li", text);

  async send(text, action) {
    await this.find("#message").fill(text);
    await this.press(action);
    await eventually(() => this.find("#message").inputValue(), "");
  }

  async unlock(key) {
    await this.page.getByLabel("ASYNCAGENT_API_KEY").fill(key);
    await this.press("Open");
  }

  scrollThroughQuestion() {
    return eventually(async () => {
      const asked = this.find("#asked");
      await asked.evaluate((box) => (box.scrollTop = box.scrollTop + box.clientHeight + 1 < box.scrollHeight ? box.scrollTop + box.clientHeight / 2 : 0));
      return this.find("#approve").isEnabled();
    });
  }

  /** Whether the middle of the element is on screen, with nothing over it. */
  isInView = (selector) =>
    this.find(selector).evaluate((element) => {
      const { x, y, width, height } = element.getBoundingClientRect();
      return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    });

  /** Checks contrast, names and roles in both schemes, and that nothing sticks out sideways. */
  async inspect(name) {
    await this.page.evaluate(axe.source);
    for (const colorScheme of ["dark", "light"]) {
      await this.page.emulateMedia({ colorScheme });
      if (pictures) await this.page.screenshot({ path: `${pictures}/${name}-${colorScheme}.png` });
      const { violations } = await this.page.evaluate(() => globalThis.axe.run({ resultTypes: ["violations"] }));
      assert.deepEqual(violations.map(({ id, nodes }) => `${id}: ${nodes[0].html} ${nodes[0].failureSummary}`), []);
    }
    assert.ok(await this.page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  }
}

let browser;
test.before(async () => (browser = await chromium.launch({ executablePath, args: ["--disable-background-networking"] })));
test.after(() => browser.close());

/**
 * A test with a server and a browser profile of its own. It also fails if a script throws, breaks the
 * page's policy, or asks for anything from elsewhere.
 */
export function scene(name, play, { config = "", prepare, ...start } = {}) {
  test(name, { timeout: 5 * PATIENCE }, async (t) => {
    const mocks = await startMocks();
    const server = new Server(agents(mocks.url) + config);
    const context = await browser.newContext({ viewport: DESKTOP, deviceScaleFactor: pictures ? 1.5 : 1 });
    t.after(async () => {
      await context.close();
      await server.remove();
      mocks.close();
    });
    prepare?.(server.folder);
    await server.start(start);
    context.setDefaultTimeout(PATIENCE);

    const faults = [];
    async function open(task, { url = server.url, viewport = DESKTOP } = {}) {
      const page = await context.newPage();
      page.on("pageerror", (error) => faults.push(error.stack));
      page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
      page.on("request", (request) => new URL(request.url()).origin === url || faults.push(request.url()));
      await page.setViewportSize(viewport);
      await page.goto(task ? `${url}/#task=${task}` : url);
      return new Tab(page);
    }
    try {
      await play({ server, mocks, context, open, t });
    } finally {
      assert.deepEqual(faults, []);
    }
  });
}
