// Users' text goes into the page only as text nodes and values, never as HTML.
const $ = (selector, within = document) => within.querySelector(selector);
const element = (tag, text) => Object.assign(document.createElement(tag), { textContent: text });
const FIELDS = ["text", "speaker"];
const TYPING_PAUSE = 400, RETRY = 2000;

let page = { speakers: [] }, cards = [], numbered = [];

// One request at a time, so that each edit starts from the answer to the last.
let queue = Promise.resolve();
const inTurn = task => (queue = queue.then(task, task));

async function call(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw Object.assign(new Error("the server does not answer: start the review command again"), { passing: true });
  });
  const answer = await response.json();
  if (answer.error) throw Object.assign(new Error(answer.error.message), { passing: response.status === 423 });
  return { ...answer, conflict: response.status === 409 };
}

class Card {
  constructor(clip) {
    this.root = $("template").content.firstElementChild.cloneNode(true);
    this.audio = $("audio", this.root);
    this.fields = Object.fromEntries(FIELDS.map(name => [name, $(`[name=${name}]`, this.root)]));
    this.typed = new Set();  // the fields that hold what the file does not
    this.show(clip);
    this.audio.hidden = !clip.has_audio;
    if (clip.has_audio) this.audio.src = `/audio?${new URLSearchParams({ key: clip.key })}`;
    this.audio.onplay = () => cards.forEach(card => card !== this && card.audio.pause());
    this.audio.onerror = () => call(this.audio.src).catch(error => this.say("", `No sound: ${error.message}`));
    for (const [name, field] of Object.entries(this.fields)) {
      field.oninput = () => {
        this.typed.add(name);
        this.say("");
        if (name === "text" && field.value.trim()) this.saveIn(TYPING_PAUSE);
      };
      field.onblur = () => this.save();
    }
    $(".choose", this.root).onclick = () => this.chooseVoice();
    $(".toggle", this.root).onclick = () => this.toggle();
    $(".confirm", this.root).onclick = () => this.confirm();
  }

  show(clip) {
    const { root } = this, byHand = clip.review === "drop";
    this.clip = clip;
    for (const [name, field] of Object.entries(this.fields)) {
      // The saved form has single spaces, and must not take away the one that was just typed.
      const isSame = field.value.trim().replace(/\s+/g, " ") === clip[name];
      if (!this.typed.has(name) && !isSame) field.value = clip[name];
    }
    const state = clip.reason ? "dropped" : clip.review ? "reviewed" : clip.notes.length ? "doubtful" : "kept";
    const done = clip.review === "keep" ? "Restored" : "Checked";
    root.className = state;
    root.ariaLabel = $(".name", root).textContent = clip.name;
    $(".status", root).textContent =
      { dropped: byHand ? "Dropped by you" : "Dropped", reviewed: done, doubtful: "Doubtful", kept: "Kept" }[state];
    const reason = clip.reason && !byHand ? [clip.reason + (clip.advice && `: ${clip.advice}`)] : [];
    $(".why", root).replaceChildren(...[...reason, ...clip.notes].map(note => element("li", note)));
    const tags = { both: "span", text: "del", heard: "ins" };
    $(".differences", root).replaceChildren(...clip.differences.map(([kind, words]) => element(tags[kind], words)));
    for (const run of root.querySelectorAll(".differences :is(del, ins)")) run.dir = "auto";
    $(".compared", root).hidden = !clip.differences.length;
    $(".choose", root).hidden = !clip.can_be_voice || clip.speaker === page.voice_label;
    $(".toggle", root).textContent = clip.reason ? "Restore" : "Drop";
  }

  say(status, error = "") {
    $(".saved", this.root).textContent = status;
    $(".error", this.root).textContent = error;
  }

  saveIn(delay) {
    clearTimeout(this.timer);
    this.timer = setTimeout(() => this.save(), delay);
  }

  // Saves what was typed, and then the verdict that `review` gives for the clip as it is by then.
  save(review) {
    return inTurn(async () => {
      const typed = Object.fromEntries([...this.typed].map(name => [name, this.fields[name].value]));
      if (this.typed.size && !(await this.send(typed))) return false;
      const verdict = review?.(this.clip) ?? this.clip.review;
      return verdict === this.clip.review || this.send({ review: verdict });
    });
  }

  async send(changes) {
    const names = Object.keys(changes), was = Object.fromEntries(names.map(name => [name, this.clip[name]]));
    try {
      const clip = await call("/edit", { key: this.clip.key, changes, was });
      const yours = [...this.typed].map(name => this.fields[name].value).join(" / ");
      for (const name of names) if (clip.conflict || this.fields[name]?.value === changes[name]) this.typed.delete(name);
      this.show(clip);
      if (clip.conflict) this.say("Not saved", `This clip was changed elsewhere, as shown now.${yours && ` You typed: ${yours}`}`);
      else this.say("Saved");
      return !clip.conflict;
    } catch (error) {
      this.say("Not saved", `Not saved: ${error.message}`);
      if (error.passing && this.typed.size) this.saveIn(RETRY);
      return false;
    }
  }

  toggle() {
    const review = this.clip.reason ? "keep" : "drop";
    return this.save(() => review);
  }

  async confirm() {
    // A dropped clip stays dropped. To call its text checked would restore it, if the text is the reason.
    const isBadText = clip => !clip.text || ["wrong_transcript", "invalid_text", "oversized_text"].includes(clip.reason);
    if (await this.save(clip => (clip.reason && isBadText(clip) ? "drop" : clip.review || "checked"))) await move(this, 1);
  }

  pick(speaker) {
    this.fields.speaker.value = speaker;
    this.typed.add("speaker");
    this.save();
  }

  async chooseVoice() {
    if ($(".choose", this.root).hidden || !(await this.save())) return;
    try {
      await call("/voice", { key: this.clip.key });
    } catch (error) {
      return this.say("Not saved", `Not saved: ${error.message}`);
    }
    numbered = [];
    await load(page.start);
    (cards.find(card => card.clip.key === this.clip.key) ?? cards[0])?.root.focus();
  }

  edit(name) {
    const field = this.fields[name];
    field.focus();
    field.setSelectionRange(name === "text" ? field.value.length : 0, field.value.length);
  }

  play(fromStart) {
    if (fromStart) this.audio.currentTime = 0;
    if (fromStart || this.audio.paused) this.audio.play().catch(() => {});  // onerror says why
    else this.audio.pause();
  }
}

// Shows a page of clips, unless that would discard what was typed.
function load(start = 0) {
  return inTurn(async () => {
    try {
      if (cards.some(card => card.typed.size)) throw new Error("an edit below is not saved: correct it, or reload to discard it");
      page = await call(`/clips?${new URLSearchParams({ view: $("#view").value, search: $("#search").value, start })}`);
    } catch (error) {
      $("#error").textContent = `Cannot show the clips: ${error.message}`;
      $("#error").scrollIntoView({ block: "nearest" });
      return false;
    }
    page.start = start;
    cards.forEach(card => { card.audio.removeAttribute("src"); card.audio.load(); });  // a browser has few players
    cards = page.clips.map(clip => new Card(clip));
    numbered = [...new Set([...numbered, ...page.speakers])].slice(0, 9);  // a key keeps its speaker
    const [first, last, total] = [page.before + 1, page.before + cards.length, page.total].map(n => n.toLocaleString());
    $("#clips").replaceChildren(...cards.map(card => card.root));
    $("#count").textContent = cards.length ? `${first}–${last} of ${total}` : "No clips";
    $("#error").textContent = "";
    $("#about").textContent = `The most doubtful come first. Edits are saved to ${page.tables.join(", ")}. ` +
      `To use them, give the same ${page.voice ? "voice" : "prepare"} command again.`;
    $("#voice-key").hidden = !page.clips.some(clip => clip.can_be_voice);
    $("#speakers").replaceChildren(...page.speakers.map(name => new Option(name)));
    $("#numbered").replaceChildren(...numbered.map((name, index) => {
      const entry = element("span", " ");
      entry.prepend(element("kbd", index + 1));
      entry.append(element("bdi", name), name === page.voice_label ? " (the voice)" : "");
      return entry;
    }));
    for (const name of ["previous", "next"]) $(`#${name}`).disabled = page[name] === null;
    showUndone();
    return true;
  });
}

// A spreadsheet that was opened before an edit writes the old cell back when it is saved.
async function showUndone() {
  const { count } = await call("/undone").catch(() => ({})), isNew = $("#undone").hidden;
  $("#undone").hidden = !count;
  $("#undone span").textContent = `Another program has undone ${count} of your edits. Is a spreadsheet still open?`;
  if (count && isNew) $("#undone").scrollIntoView({ block: "nearest" });
}

function visit(card) {
  card?.root.focus({ preventScroll: true });
  card?.root.scrollIntoView({ block: "nearest" });
  card?.play(true);
}

async function turn(step) {
  const start = step > 0 ? page.next : page.previous;
  if (start !== null && (await load(start))) visit(cards.at(step > 0 ? 0 : -1));
}

async function move(card, step) {
  const next = cards[cards.indexOf(card) + step];
  if (next) return visit(next);
  card.root.focus();
  await turn(step);
}

document.onkeydown = event => {
  const { target } = event, card = cards.find(card => card.root.contains(target));
  if (event.isComposing || event.keyCode === 229 || event.altKey) return;  // an input method's keys are its own
  const held = event.ctrlKey || event.metaKey;
  // On a keyboard with another script, a letter is known by its place.
  const key = /^[ -~]+$/.test(event.key) ? event.key.toLowerCase() : event.code.replace(/^(Key|Digit)/, "").toLowerCase();
  let actions = {};
  if (card && target.name) {
    const leave = () => card.root.focus();
    actions = held ? { enter: () => card.play(true) } : { escape: leave, enter: target.name === "text" ? () => card.confirm() : leave };
  } else if (target.id === "search") {
    actions = { enter: () => load().then(() => visit(cards[0])), escape: () => cards[0]?.root.focus() };
  } else if (card && !held) {
    actions = {
      arrowdown: () => move(card, 1),
      arrowup: () => move(card, -1),
      e: () => card.edit("text"),
      s: () => card.edit("speaker"),
      v: () => card.chooseVoice(),
      d: () => card.toggle(),
      "/": () => $("#search").select(),
      ...Object.fromEntries(numbered.map((name, index) => [index + 1, () => card.pick(name)])),
      ...(target === card.root && { " ": () => card.play(), enter: () => card.confirm() }),  // a button keeps these
    };
  } else if (!held && target.id !== "view") {
    actions = { arrowdown: () => visit(cards[0]), "/": () => $("#search").select() };
  }
  if (!Object.hasOwn(actions, key)) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) actions[key]();
};

let searching;
$("#search").oninput = () => { clearTimeout(searching); searching = setTimeout(load, TYPING_PAUSE); };
$("#search").addEventListener("keydown", event => event.key === "Enter" && clearTimeout(searching));
$("#view").onchange = () => load();
$("#previous").onclick = () => turn(-1);
$("#next").onclick = () => turn(1);
$("#undone button").onclick = () =>
  inTurn(() => call("/redo", {})).then(() => load(page.start), error => ($("#error").textContent = `Not saved: ${error.message}`));
onfocus = showUndone;
onbeforeunload = event => { if (cards.some(card => card.typed.size)) event.preventDefault(); };
await load();
cards[0]?.root.focus({ preventScroll: true });
