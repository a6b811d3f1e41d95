// Whatever comes from the agent is put into the page as text, never as markup.

/**
 * @typedef {{subject: string, cause: string}} Problem
 * @typedef {{name: string, events: number, filtered: number, interceptors: string[], paused: ?string}} Source
 * @typedef {{name: string, up: boolean, delivered: number, queued: number, buffered: number}} Store
 * @typedef {{name: string, host: string, connected: boolean, refused: ?string, problems: string[],
 *   last_contact: number, complete_until: ?number, backlog_events: number, events: number, version: string,
 *   config_hash: string, certificate_expires: ?number, release: ?number, update: ?string, update_failed: boolean}} Host
 * @typedef {{healthy: boolean, delivering: boolean, central: boolean, host: string, version: string, now: number,
 *   started: number, problems: Problem[], sources: Source[], stores: Store[], hosts?: Host[], spool_bytes: number,
 *   spool_limit_bytes: number, dead_letters: number, events: {read: number}}} Status
 */

const HISTORY = 120;
const MOST_ROWS = 200;
const token = new URLSearchParams(location.search).get("token") ?? "";
const number = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact" });

/** @param {string} id */
const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {number} milliseconds */
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** @param {string} path @param {Record<string, string>} query */
async function get(path, query) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { headers: { Authorization: `Bearer ${token}` } });
  if (!response.ok) throw new Error(await response.text());
  return response.text();
}

/** @param {number} seconds */
function ago(seconds) {
  if (seconds < 90) return `${Math.max(0, seconds)} s ago`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}

/** @param {string} id @param {number[]} values */
function chart(id, values) {
  /** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text */
  const shape = (tag, attributes, text = "") => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
    made.textContent = text;
    return made;
  };
  const [left, right, top, bottom] = [40, byId(id).clientWidth, 8, 92];
  const peak = Math.max(10, ...values) * 1.1;
  const span = Math.max(10, values.length - 1);
  const points = values.map((value, index) => {
    const age = values.length - 1 - index;
    return `${right - ((right - left) * age) / span},${bottom - ((bottom - top) * value) / peak}`;
  });
  byId(id).replaceChildren(
    ...[top, bottom].map((y) => shape("line", { x1: left, x2: right, y1: y, y2: y })),
    shape("text", { x: 0, y: top + 4 }, compact.format(peak)),
    shape("text", { x: 0, y: bottom + 4 }, "0"),
    shape("text", { x: left, y: bottom + 15 }, ago(span)),
    shape("text", { x: right, y: bottom + 15, "text-anchor": "end" }, "now"),
    shape("polyline", { points: points.join(" ") }),
  );
}

/** @param {Status} status */
function showPipeline(status) {
  /** @param {string} health @param {string} title @param {string} detail */
  const stage = (health, title, detail) => element("div", `stage ${health}`, title, element("small", "", detail));
  /** @param {string} subject */
  const troubled = (subject) => status.problems.some((problem) => problem.subject === subject);
  const sources = status.sources.map((source) => {
    const filters = source.interceptors.length ? `; ${source.interceptors.join(", ")} dropped ${number.format(source.filtered)}` : "";
    const health = source.paused || troubled(`source ${source.name}`) ? "warn" : "good";
    return stage(health, source.name, `${number.format(source.events)} read${filters}${source.paused ? `; paused: ${source.paused}` : ""}`);
  });
  const stores = status.stores.map((store) => {
    const detail = `${number.format(store.delivered)} delivered, ${number.format(store.queued + store.buffered)} waiting`;
    return stage(store.up ? "good" : "bad", `${store.name}${store.up ? "" : " is down"}`, detail);
  });
  const [used, limit] = [status.spool_bytes, status.spool_limit_bytes].map((bytes) => number.format(bytes / 2 ** 20));
  const spool = [stage(troubled("spool") ? "bad" : "good", "spool", `${used} of ${limit} MiB`)];
  if (status.dead_letters) spool.push(stage("warn", "dead letters", number.format(status.dead_letters)));
  const arrow = () => element("span", "dim", "→");
  byId("pipeline").replaceChildren(element("div", "", ...sources), arrow(), element("div", "", ...spool), arrow(), element("div", "", ...stores));
}

/** Those in trouble come first. @param {Host[]} hosts @param {number} now */
function showFleet(hosts, now) {
  /** @param {Host} host */
  const trouble = (host) => (host.connected ? Number(host.problems.length > 0 || host.update_failed) : 2);
  /** @param {Host} host */
  const version = (host) => (host.release ? `${host.version}, release ${host.release}` : host.version);
  const found = hosts.filter((host) => `${host.name} ${host.host}`.includes(byId("find").value));
  const rows = found.sort((a, b) => trouble(b) - trouble(a)).slice(0, MOST_ROWS).map((host) => {
    const state = host.refused ? `refused: ${host.refused}` : host.connected ? (host.problems[0] ?? host.update ?? "connected") : "silent";
    const cells = [
      ago(now - host.last_contact),
      host.complete_until ? ago(now - host.complete_until) : "unknown",
      number.format(host.backlog_events),
      number.format(host.events),
      version(host),
      host.config_hash,
      host.certificate_expires ? new Date(host.certificate_expires * 1000).toISOString().slice(0, 10) : "none",
    ];
    const name = element("td", "", host.name, element("small", "", host.host === host.name ? "" : ` ${host.host}`));
    return element("tr", "", name, element("td", ["good", "warn", "bad"][trouble(host)], state), ...cells.map((text) => element("td", "", text)));
  });
  const connected = hosts.filter((host) => host.connected).length;
  /** @type {Map<string, number>} */
  const spread = new Map();
  for (const host of hosts.filter((host) => host.version)) {
    const update = host.update_failed ? " (update failed)" : host.update ? " (update pending)" : "";
    spread.set(version(host) + update, (spread.get(version(host) + update) ?? 0) + 1);
  }
  const summary = [`${connected} of ${hosts.length} connected`, ...[...spread].map(([name, count]) => `${count} on ${name}`)];
  if (found.length > MOST_ROWS) summary.push(`the first ${MOST_ROWS} are shown`);
  byId("fleet-summary").textContent = summary.join("; ");
  byId("hosts").replaceChildren(...rows);
}

/** @param {string} className @param {string} text */
function showVerdict(className, text) {
  Object.assign(byId("verdict"), { className, textContent: text });
}

async function watchStatus() {
  /** @type {number[][]} */
  const [rates, backlogs] = [[], []];
  /** @type {{time: number, read: number, started: number} | undefined} */
  let last;
  /** @type {Host[]} */
  let hosts = [];
  for (let turn = 0; ; turn++, await sleep(1000)) {
    try {
      // A large fleet is fetched less often, so that an open page costs the collector little.
      const withHosts = turn % Math.ceil((hosts.length + 1) / 200) === 0;
      /** @type {Status} */
      const status = JSON.parse(await get("api/status", withHosts ? { hosts: "yes" } : {}));
      const time = performance.now() / 1000;
      if (last?.started === status.started) rates.push((status.events.read - last.read) / (time - last.time));
      last = { time, read: status.events.read, started: status.started };
      hosts = status.hosts ?? hosts;
      const atAgents = hosts.reduce((sum, host) => sum + host.backlog_events, 0);
      const here = status.stores.reduce((sum, store) => sum + store.queued + store.buffered, 0);
      backlogs.push(here + atAgents);
      for (const series of [rates, backlogs]) series.splice(0, series.length - HISTORY);

      byId("who").textContent = `${status.central ? "collector" : "agent"} on ${status.host}, version ${status.version}`;
      if (status.healthy) showVerdict("good", "All is well");
      else showVerdict(status.delivering ? "warn" : "bad", status.delivering ? "Delivering, with problems" : "Not delivering");
      byId("problems").replaceChildren(...status.problems.map((problem) => element("li", "", `${problem.subject}: ${problem.cause}`)));
      byId("rate").textContent = `${number.format(rates.at(-1) ?? 0)} events a second`;
      byId("queued").textContent = `${number.format(here)} events here${status.central ? `, ${number.format(atAgents)} at agents` : ""}`;
      chart("throughput", rates);
      chart("backlog", backlogs);
      showPipeline(status);
      byId("fleet").hidden = !status.central;
      if (withHosts) showFleet(hosts, status.now);
    } catch (error) {
      showVerdict("bad", `No answer from the agent: ${error}`);
    }
  }
}

async function watchTail() {
  for (const tail = byId("tail"); ; ) {
    const began = performance.now();
    const idle = byId("paused").checked || document.hidden;
    const lines = idle ? "" : await get("api/tail", { category: byId("category").value, host: byId("host").value }).catch(() => "");
    for (const line of lines.split("\n").filter(Boolean)) {
      /** @type {{timestamp: string, category: string, headers: Record<string, string>, body: string}} */
      const event = JSON.parse(line);
      const origin = `${event.timestamp.slice(11, 19)} ${event.headers.agent ?? event.headers.host ?? ""} ${event.category}  `;
      tail.append(element("div", "", element("span", "dim", origin), event.body));
      tail.scrollTop = tail.scrollHeight;
    }
    while (tail.childElementCount > MOST_ROWS) tail.firstElementChild?.remove();
    await sleep(1000 - (performance.now() - began));
  }
}

watchStatus();
watchTail();
