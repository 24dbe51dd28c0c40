// node visit.cjs CHROMIUM STEPS: uses the example page at a phone's width, and prints as JSON what it
// shows after each step. STEPS is a JSON list of objects with any of these keys, acted on in this
// order: `copy` (a folder and where its files go), `fail` (the end of a URL, and a status or "abort"),
// `open` (a URL), `pick` (a photo), `canvas` and `screenshot` (PNG files to write).
const fs = require("node:fs");
const path = require("node:path");
const { chromium } = require("playwright-core");

const [executablePath, steps] = process.argv.slice(2);
const OFFLINE = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
];

const shown = (page) =>
  page.evaluate(() => ({
    note: document.querySelector("#note").textContent,
    rows: [...document.querySelectorAll("#result:not([hidden]) tbody tr")].map((row) =>
      [...row.cells].map((cell) => cell.textContent),
    ),
    focused: document.activeElement.id,
    picked: document.querySelector("#photo").value,
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  }));

// The page's note ends in an ellipsis while it is busy.
const settled = (page, start) =>
  page.waitForFunction((start) => {
    const note = document.querySelector("#note").textContent;
    return note.startsWith(start) && !note.endsWith("…");
  }, start);

(async () => {
  const browser = await chromium.launch({ executablePath, args: OFFLINE });
  try {
    const page = await browser.newPage({ viewport: { width: 340, height: 700 } });
    page.setDefaultTimeout(120_000);
    const [requests, views] = [[], []];
    page.on("request", (request) => requests.push(request.url()));
    for (const { copy, fail, open, pick, canvas, screenshot } of JSON.parse(steps)) {
      if (copy) fs.cpSync(...copy, { recursive: true, preserveTimestamps: true });
      await page.unrouteAll();
      if (fail) {
        const [end, status] = fail;
        await page.route(`**/*${end}`, (route) => (status === "abort" ? route.abort() : route.fulfill({ status })));
      }
      if (open) await page.goto(open);
      if (pick) {
        await settled(page, "");
        await page.focus("#photo");
        await page.setInputFiles("#photo", pick);
      }
      await settled(page, pick ? path.basename(pick) : "");
      if (canvas) {
        const url = await page.evaluate(() => document.querySelector("canvas").toDataURL());
        fs.writeFileSync(canvas, url.split(",")[1], "base64");
      }
      if (screenshot) await page.screenshot({ path: screenshot, fullPage: true });
      views.push(await shown(page));
    }
    console.log(JSON.stringify({ views, requests }));
  } finally {
    await browser.close();
  }
})();
