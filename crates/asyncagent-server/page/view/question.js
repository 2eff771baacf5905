// A question with its own buttons. It sits under the transcript and doesn't scroll with it.

/** @import {ProposedCall} from "../state/types.js" */
/** @import {Question} from "../state/questions.js" */
/** @import {Task} from "../state/tasks.js" */

import { answer, isUnderWay } from "../state/actions.js";
import { explain } from "../state/api.js";
import { asText, fieldsOf } from "../state/json.js";
import { allows, amendReply, approval, questionOnShow, refusal, replyTo, response, settle } from "../state/questions.js";
import { changed } from "../state/signal.js";
import { data, text } from "./content.js";
import { button, element, find, onSubmitKey, setChild, setText, setValue } from "./dom.js";
import { plain } from "./format.js";
import { markdown } from "./markdown.js";

const card = find("#question");
const asked = find("#asked");
/** @type {HTMLTextAreaElement} */
const words = find("#words");
/** @type {HTMLButtonElement[]} */
const [approve, refuse, respond, reply] = [find("#approve"), find("#refuse"), find("#respond"), find("#answer")];

/** @type {Question | undefined} The one that the buttons are for. */
let drawn;
/** @type {Set<Element>} The calls' starts and ends that haven't been on screen. */
const unseen = new Set();
const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) if (isIntersecting) unseen.delete(target);
  changed();
});

/** @type {(question: Question, call: ProposedCall, place: number) => HTMLElement} */
function editor(question, call, place) {
  const fields = fieldsOf(call.args).map(([name, value]) => {
    const field = element("textarea", "code");
    field.value = new Map(Object.entries(replyTo(question).edits[place] ?? {})).get(name) ?? asText(value);
    field.spellcheck = false;
    field.addEventListener("input", () => {
      const { edits } = replyTo(question);
      amendReply(question, { edits: { ...edits, [place]: { ...edits[place], [name]: field.value } } });
    });
    return element("label", "", plain(typeof value === "string" ? name : `${name}, as JSON`), field);
  });
  return element("div", "stack", ...fields);
}

/** @type {(question: Question, call: ProposedCall, place: number) => HTMLElement} */
function tickBox(question, call, place) {
  const box = Object.assign(element("input", ""), { type: "checkbox" });
  box.checked = !replyTo(question).refused.includes(place);
  box.disabled = !allows(call, "reject");
  box.addEventListener("change", () => {
    const others = replyTo(question).refused.filter((each) => each !== place);
    amendReply(question, { refused: box.checked ? others : [...others, place] });
  });
  return element("label", "tick", box, element("b", "", plain(call.name)));
}

/** @type {(question: Question, call: ProposedCall, place: number) => HTMLElement} */
function callSection(question, call, place) {
  const args = element("div", "");
  const isEditing = () => Boolean(replyTo(question).edits[place]);
  const show = () => {
    args.replaceChildren(isEditing() ? editor(question, call, place) : data(call.args, { whole: true }));
    edit.textContent = isEditing() ? "Undo edits" : "Edit";
  };
  const edit = button("", () => {
    const { [place]: own, ...others } = replyTo(question).edits;
    amendReply(question, { edits: own ? others : { ...others, [place]: {} } });
    show();
    args.querySelector("textarea")?.focus();
  }, "small");
  edit.hidden = !allows(call, "edit") || !fieldsOf(call.args).length;
  show();
  const heading = element("div", "bar", question.calls.length > 1 ? tickBox(question, call, place) : element("b", "", plain(call.name)), edit);
  const end = element("div", "end");
  for (const edge of [heading, end]) {
    unseen.add(edge);
    sightings.observe(edge);
  }
  return element("div", "call", heading, args, end);
}

/** @param {Question} question */
function present(question) {
  sightings.disconnect();
  unseen.clear();
  asked.scrollTop = 0;
  if (!question.calls.length) return markdown(question.text);
  const wording = element("details", "", element("summary", "", "As it was asked"), text(question.text));
  // With no arguments to show, only the words say what the call would do.
  wording.open = question.calls.some((call) => !fieldsOf(call.args).length);
  return element("div", "stack", ...question.calls.map((call, place) => callSection(question, call, place)), wording);
}

/**
 * Why Approve can't be pressed, if it can't.
 * @param {Question} question
 */
function obstacle(question) {
  try {
    approval(question);
  } catch (error) {
    return explain(error);
  }
  return unseen.size ? "Scroll through all of it to approve." : "";
}

/** @param {Question} question */
function approveLabel(question) {
  const { calls } = question;
  const { refused, edits } = replyTo(question);
  const some = refused.length ? `${calls.length - refused.length} of ` : "";
  const what = calls.length === 1 ? plain(calls[0].name) : `${some}${calls.length} calls`;
  return `Approve ${what}${Object.keys(edits).length ? " as edited" : ""}`;
}

/** @param {Question} question */
function heading({ calls, forSupervisor }) {
  if (forSupervisor) return "Waiting for its supervisor. You may answer too.";
  return calls.length ? "Waiting for your approval" : "Waiting for your answer";
}

/** @param {Task | undefined} task */
export function draw(task) {
  const onShow = questionOnShow(task);
  drawn = onShow?.question;
  card.hidden = !onShow;
  setChild(asked, drawn, ({ key }) => key, present);
  setValue(words, drawn ? replyTo(drawn).words : "");
  setText(approve, drawn ? approveLabel(drawn) : "");
  if (!onShow) return;

  const { question, isNoticed, hasNext } = onShow;
  const isSending = isUnderWay("answer", question.task);
  // The person's own answer can be heard of before its reply comes.
  const isGone = onShow.isGone && !isSending;
  const isApproval = question.calls.length > 0;
  const hasWords = words.value.trim() !== "";
  const isBarred = !isNoticed || isGone || isSending;
  const hindrance = isApproval && isNoticed && !isGone ? obstacle(question) : "";
  /** @param {string} decision */
  const isOffered = (decision) => isApproval && question.calls.every((call) => allows(call, decision));

  card.classList.toggle("gone", isGone);
  setText(find("h3", card), isGone ? "This question is no longer open. It was answered or dropped." : heading(question));
  setText(find("#hindrance"), hindrance);
  find("#next").hidden = !isGone;
  setText(find("#next"), hasNext ? "Show the next question" : "Dismiss");
  words.placeholder = words.ariaLabel = isApproval ? "A reason, if you refuse" : "Your answer";
  approve.hidden = !isApproval;
  approve.disabled = isBarred || hindrance !== "";
  setText(refuse, question.calls.length > 1 ? "Refuse all" : "Refuse");
  refuse.hidden = !isOffered("reject");
  refuse.disabled = isBarred;
  respond.hidden = !isOffered("respond") || !hasWords;
  respond.disabled = isBarred;
  reply.hidden = isApproval;
  reply.disabled = isBarred || !hasWords;
}

export function listen() {
  /** @type {(target: HTMLElement, action: (question: Question) => unknown) => void} */
  const onPress = (target, action) =>
    target.addEventListener("click", ({ detail: clicks }) => {
      if (!drawn || clicks > 1) return;
      // A key that is held down mustn't press the button again for the next question.
      find("#scroll").focus();
      action(drawn);
    });
  onPress(approve, (question) => answer(question, approval(question)));
  onPress(refuse, (question) => answer(question, refusal(question)));
  onPress(respond, (question) => answer(question, response(question)));
  onPress(reply, (question) => answer(question, words.value));
  onPress(find("#next"), settle);
  words.addEventListener("input", () => drawn && amendReply(drawn, { words: words.value }));
  onSubmitKey(words, () => reply.hidden || reply.click());
}
