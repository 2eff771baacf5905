// One thread: its facts, its transcript, and what a person can do to it.

import * as api from "./api.js";
import { attempt, duration, element, find, instruction, plain, setText, submitByKey, tokens, wording } from "./show.js";
import { elapsed, isWorking, tasks } from "./tasks.js";

/** How many messages are fetched at a time, and how much of each is shown unasked. */
const [PAGE, PREVIEW] = [50, 4000];

const pane = find("#detail");
const scroll = find("#scroll");
const transcript = find("#transcript");
/** @type {HTMLFormElement} */
const composer = find("#composer");
/** @type {HTMLTextAreaElement} */
const text = find("textarea", composer);

/** The open thread, and the range of its messages in the transcript. */
let shown = { id: "", run: "", from: 0, to: 0 };
/** What was typed for each thread and not sent. @type {Map<string, {words: string, answering: api.Question?}>} */
const unsent = new Map();
/** The question that was open when the person began to type, which their answer is for. @type {api.Question?} */
let answering = null;

/** The question on show, and since when. @type {{id?: string, since: number}} */
let asked = { since: 0 };

export const openId = () => shown.id;

/** @param {string} id The thread to show, or nothing. */
export function open(id) {
  if (text.value) unsent.set(shown.id, { words: text.value, answering });
  else unsent.delete(shown.id);
  text.value = unsent.get(id)?.words ?? "";
  shown = { id, run: "", from: 0, to: 0 };
  answering = unsent.get(id)?.answering ?? null;
  transcript.replaceChildren();
  find("#queued").replaceChildren();
  setText(find("#draft"), "");
  setText(find(".problem", pane), "");
  draw();
}

/** @param {api.Question?} question */
const isApproval = (question) => question !== null && Boolean(question.value?.tool || question.value?.action_requests || wording(question).endsWith("(yes or no)"));

export function draw() {
  const task = tasks.get(shown.id);
  pane.hidden = !task;
  if (!task) return;
  const { run } = task;
  const [time, question] = [elapsed(task, Date.now()), run?.question];
  Object.assign(find("#status"), { className: "status" }).dataset.status = task.status;
  setText(find("#status"), task.status);
  setText(find("#title"), task.purpose);
  const facts = Object.entries({
    Agent: task.agent || "–",
    "Last run": time === null ? "–" : duration(time),
    Tokens: tokens(task.usage.total_tokens),
    Id: task.thread_id,
  });
  const list = find("#facts");
  if (!list.children.length) {
    list.append(...facts.map(([name]) => element("div", "", element("dt", "", name), element("dd", ""))));
  }
  facts.forEach(([, value], place) => setText(find("dd", list.children[place]), value));

  setText(find("#activity"), plain(run?.activity ?? ""));
  setText(find("#error"), plain(run?.error ?? ""));
  setText(find("#asked"), question ? wording(question) : "");
  find("#question").hidden = !question;
  find("#earlier").hidden = shown.from === 0;
  find("#cancel").hidden = !(isWorking(task) || question);
  composer.hidden = !run;
  if (!text.value) answering = question ?? null;
  if (question?.id !== asked.id) asked = { id: question?.id, since: performance.now() };
  // The second half of a double click must not approve the next call.
  /** @type {HTMLButtonElement} */ (find("#approve")).disabled = performance.now() - asked.since < 500;
  const [steers, decides] = [isWorking(task) && !answering, isApproval(answering)];
  find("#queue").hidden = !steers;
  find("#send").hidden = decides;
  find("#approve").hidden = find("#refuse").hidden = !decides;
  setText(find("#approve"), plain(`Approve ${answering?.value?.tool ?? ""}`.trim()));
  setText(find("#send"), answering ? "Answer" : steers ? "Steer now" : "Send");
  text.placeholder = decides ? "A reason, if you refuse" : answering ? "Your answer" : steers ? "New instructions" : "A follow-up";
}

/**
 * @param {string} words
 * @param {string} kind
 */
function paragraph(words, kind) {
  const body = element("p", `text ${kind}`, plain(words.slice(0, PREVIEW)));
  body.dir = kind ? "ltr" : "auto";
  if (words.length <= PREVIEW) return [body];
  const more = element("button", "", `Show all ${words.length.toLocaleString()} characters`);
  more.addEventListener("click", () => {
    body.textContent = plain(words);
    more.remove();
  });
  return [body, more];
}

/** @param {{thread_id: string, subagent: string, status: string}} about */
function link({ thread_id: task, subagent, status }) {
  const words = plain([subagent, status, tasks.get(task)?.purpose].filter(Boolean).join(" · "));
  return tasks.has(task) ? Object.assign(element("a", "text", words), { href: `#${new URLSearchParams({ task })}` }) : element("p", "text", words);
}

/** @param {api.Message} message */
function entry({ type, content, name, status, tool_calls: calls = [], response_metadata: metadata }) {
  const blocks = typeof content === "string" ? [content] : content;
  const words = blocks.map((block) => (typeof block === "string" ? block : (block?.text ?? `[${block?.type}]`))).join("\n");
  const kind = metadata?.async_subagent_notice ? "notice" : type;
  /** @type {Record<string, string>} */
  const speakers = { human: "Instruction", ai: "Agent", tool: `Result of ${name ?? "a tool"}`, notice: "Notice" };
  const item = element("li", kind === "human" ? "human" : status === "error" ? "failed" : "");
  item.append(element("h3", "", plain(Object.hasOwn(speakers, kind) ? speakers[kind] : kind)));
  const body = words ? paragraph(words, kind === "tool" || kind === "notice" ? "code" : "") : [];
  const about = [metadata?.async_subagent ?? metadata?.async_subagents ?? []].flat();
  if (about.length && status !== "error") {
    // This text was written for a model. A person gets the tasks that it is about.
    item.append(...about.slice(0, 100).map(link), element("details", "", element("summary", "", "What the model read"), ...body));
  } else {
    item.append(...body);
  }
  item.append(...calls.flatMap((call) => paragraph(`${call.name} ${JSON.stringify(call.args)}`, "code")));
  return item;
}

/** Fetches what the transcript lacks, and keeps to its end if the person was there. */
export async function catchUp() {
  const [view, task] = [shown, tasks.get(shown.id)];
  if (!task) return draw();
  const [run, count] = [task.run?.run_id ?? "", task.message_count];
  // A new run may have rolled messages back.
  const afresh = view.run !== run || count < view.to || count - view.to > PAGE;
  const from = afresh ? Math.max(0, count - PAGE) : view.to;
  const asks = from < count || isWorking(task);
  const { messages, draft, queued } = asks ? await api.messages(view.id, from, count - from) : { messages: [], draft: null, queued: [] };
  if (view !== shown) return;
  const atEnd = view.to === 0 || scroll.scrollHeight - scroll.scrollTop - scroll.clientHeight < 40;
  if (afresh) transcript.replaceChildren();
  transcript.append(...messages.map(entry));
  Object.assign(view, { run, from: afresh ? from : view.from, to: from + messages.length });
  find("#queued").replaceChildren(...queued.map((words) => element("li", "human", element("h3", "", "Queued"), ...paragraph(words, ""))));
  setText(find("#draft"), plain((draft ?? "").slice(-PREVIEW)));
  draw();
  if (atEnd) scroll.scrollTop = scroll.scrollHeight;
}

async function showEarlier() {
  const [view, end] = [shown, shown.from];
  const from = Math.max(0, end - PAGE);
  const { messages } = await api.messages(view.id, from, end - from);
  if (view !== shown || view.from !== end) return;
  const fromEnd = scroll.scrollHeight - scroll.scrollTop;
  transcript.prepend(...messages.map(entry));
  view.from = from;
  draw();
  scroll.scrollTop = scroll.scrollHeight - fromEnd;
}

/** @param {object} body */
function send(body) {
  const graph = tasks.get(shown.id)?.run?.graph_id;
  return api.createRun(shown.id, { assistant_id: graph, keep_settings: true, ...body });
}

/**
 * The question's id goes along, so that a later question can't take this answer.
 * @param {string} words
 */
const answer = (words) => send({ command: { resume: { [answering?.id ?? ""]: words } } });

/** @param {(id: string) => void} changed */
export function listen(changed) {
  /** @param {() => Promise<unknown>} action */
  const act = (action) => {
    const { id } = shown;
    return attempt(pane, () => action().finally(() => changed(id)));
  };
  /** @param {(words: string) => Promise<unknown>} deliver */
  const submit = (deliver) =>
    act(async () => {
      const [view, words] = [shown, text.value];
      await deliver(words);
      unsent.delete(view.id);
      if (view === shown && text.value === words) text.value = "";
      if (document.activeElement !== text) scroll.focus();
    });
  find("#approve").addEventListener("click", ({ detail }) => detail < 2 && submit(() => answer("yes")));
  find("#refuse").addEventListener("click", () => submit((words) => answer(`No. ${words}`.trim())));
  find("#earlier").addEventListener("click", () => act(showEarlier));
  find("#cancel").addEventListener("click", () => {
    pane.focus();
    return act(() => api.cancel(shown.id));
  });
  submitByKey(composer);
  composer.addEventListener("submit", (event) => {
    event.preventDefault();
    if (find("#send").hidden) return;
    const strategy = event.submitter?.id === "send" && !find("#queue").hidden ? "interrupt" : "enqueue";
    submit((words) => {
      const input = { messages: [{ role: "user", content: instruction(words) }] };
      return answering ? answer(words) : send({ input, multitask_strategy: strategy });
    });
  });
}
