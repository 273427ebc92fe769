// Gives worker.js its jobs, one at a time, and ends one that takes too long.

const [TICK_MS, MOST_TICKS] = [100, 30]; // ticks, as a clock also runs while the machine sleeps

// The page's security policy lets only this name a script.
const rules = { createScriptURL: () => new URL("worker.js", import.meta.url).href };
const policy = window.trustedTypes?.createPolicy("worker", rules) ?? rules;
let worker = null;
let queue = start(); // now, so that kept chats can be read once the server has gone

function reply(mostTicks) {
  return new Promise((resolve) => {
    const end = (data) => {
      clearInterval(timer);
      resolve(data);
    };
    const fail = (event) => {
      event?.preventDefault();
      worker.terminate();
      worker = null;
      end(null);
    };
    const timer = setInterval(() => --mostTicks || fail(), TICK_MS);
    Object.assign(worker, { onmessage: ({ data }) => end(data), onerror: fail, onmessageerror: fail });
  });
}

function start() {
  worker = new Worker(policy.createScriptURL(""), { type: "module" });
  return reply(Infinity);
}

// The result of a function of the worker's, or null if it failed or was ended.
export function inWorker(name, ...values) {
  return (queue = queue.then(async () => {
    if (!worker && !(await start())) return null;
    worker.postMessage([name, ...values]);
    return reply(MOST_TICKS);
  }));
}
