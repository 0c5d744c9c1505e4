// The API key and the admin key, and the dialog that asks for one when an action lacks it.

import { dropSecondClick, show } from "./dom.js";

const STORED_AS = "fitserve-api-key";
const WORDS = {
  api: { name: "API key", why: "Prompts take an API key. The admin key only steers." },
  admin: { name: "admin key", why: "It is the server's admin_key, and is kept until you reload this page." },
};

const [dialog, field, problem] = ["ask-key", "asked-key", "asked-problem"].map((id) => document.getElementById(id));

/** Only the API key outlasts a reload. */
export const keys = { api: withStorage((storage) => storage.getItem(STORED_AS)) ?? "", admin: "" };

/** The reader closed the dialog. */
export class NoKey extends Error {}

export function keepKey(kind, key) {
  keys[kind] = key;
  if (kind === "api") withStorage((storage) => (key ? storage.setItem(STORED_AS, key) : storage.removeItem(STORED_AS)));
}

export function forgetKeys() {
  for (const kind of Object.keys(keys)) keepKey(kind, "");
  dialog.close();
}

/** Why `typed` cannot be a key, or nothing. */
export function keyProblem(typed) {
  if (!typed.trim()) return typed ? "A key cannot be only spaces." : "Type the key first.";
  return /\p{Cc}/u.test(typed.trim()) ? "A key cannot hold control characters. Copy it again." : "";
}

/** Calls `send(key)`, and again with each key that the reader types for as long as the server refuses it. */
export async function withKey(kind, send, { askFirst = false } = {}) {
  let key = keys[kind] || (askFirst ? await askFor(kind) : "");
  while (true) {
    keepKey(kind, key); // at once, since an action may take long and others may follow
    try {
      return await send(key);
    } catch (error) {
      if (error.status !== 401) throw error;
    }
    keepKey(kind, "");
    key = await askFor(kind, key && `The server does not accept that ${WORDS[kind].name}.`);
  }
}

function askFor(kind, refusal = "") {
  const { name, why } = WORDS[kind];
  show(dialog.querySelector("h2"), `This needs the ${name}`);
  show(dialog.querySelector("p.quiet"), why);
  show(dialog.querySelector("label"), name[0].toUpperCase() + name.slice(1));
  show(problem, refusal);
  dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve, reject) => {
    const closed = () => {
      if (dialog.returnValue) resolve(typedKey);
      else reject(new NoKey(`Nothing was sent, since that needs the ${name}.`));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}

let typedKey = "";
dialog.addEventListener("submit", (event) => {
  event.preventDefault();
  show(problem, keyProblem(field.value));
  if (keyProblem(field.value)) return field.focus();
  typedKey = field.value.trim();
  dialog.close("typed");
});
dialog.addEventListener("close", () => {
  field.value = "";
  for (const part of dialog.querySelectorAll("h2, p, label")) show(part);
});
dialog.addEventListener("click", dropSecondClick);
dialog.querySelector("[type=button]").addEventListener("click", (event) => dropSecondClick(event) || dialog.close(""));
field.addEventListener("input", () => show(problem));

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // A browser that blocks cookies blocks storage too. The key then lasts until a reload.
  }
}
