"use strict";

const MAX_TEXT = 4096;
const $ = (id) => document.getElementById(id);
let running = null;

function tell(message, isError = false) {
  $("status").textContent = message;
  $("status").classList.toggle("error", isError);
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  const key = $("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("the API key is missing or wrong"); // no header can hold it
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/audio/${path}`, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
}

function complain(error) {
  const message = error instanceof TypeError ? "the server does not answer" : error.message;
  if (error.name === "AbortError") tell("Stopped.");
  else tell(`Error: ${message}`, true);
}

async function listVoices() {
  const { voices } = await (await call("voices")).json();
  $("voice").replaceChildren(...voices.map(({ id, name }) => new Option(name, id)));
  tell("");
}

async function speak() {
  const asked = {
    input: $("text").value,
    voice: $("voice").value,
    speed: $("speed").valueAsNumber,
    response_format: $("format").value,
    instructions: $("instructions").value,
    seed: $("seed").value ? $("seed").valueAsNumber : null,
    stream: false, // a player can seek only in a file whose header has its length
  };
  tell("Speaking…");
  const audio = await (await call("speech", { method: "POST", body: JSON.stringify(asked), signal: running.signal })).blob();
  URL.revokeObjectURL($("player").src);
  $("player").src = $("download").href = URL.createObjectURL(audio);
  const words = asked.input.match(/[\p{L}\p{M}\p{N}]+/gu)?.join("-") ?? "speech";
  $("download").download = `${[...words].slice(0, 40).join("")}.${asked.response_format}`;
  $("spoken").textContent = asked.input;
  $("result").hidden = false;
  tell("");
  $("player").play().catch(() => {}); // a browser may want another click first
}

function setRunning(controller) {
  running = controller;
  $("speak").disabled = Boolean(running);
  $("stop").hidden = !running;
}

function count() {
  const length = [...$("text").value].length;
  $("count").textContent = `${length.toLocaleString("en")} of ${MAX_TEXT.toLocaleString("en")} characters`;
  $("count").classList.toggle("error", length > MAX_TEXT);
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  setRunning(new AbortController());
  speak().catch(complain).finally(() => setRunning(null));
};
$("ask").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("ask").requestSubmit();
};
$("unlock").onsubmit = (event) => {
  event.preventDefault();
  listVoices().catch(complain);
};
$("stop").onclick = () => running.abort();
$("text").oninput = count;
$("base").textContent = new URL("v1", location.href);
count();
listVoices().catch((error) => $("unlock").hidden ? complain(error) : $("key").focus());
