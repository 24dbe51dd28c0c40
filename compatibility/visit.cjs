// node visit.cjs CHROMIUM URL SCREENSHOT PHOTO...: picks each photo on the example page, and prints
// what the page then shows, as JSON.
const { chromium } = require("playwright-core");

const [executablePath, url, screenshot, ...photos] = process.argv.slice(2);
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
    const page = await browser.newPage();
    page.setDefaultTimeout(120_000);
    const requests = [];
    page.on("request", (request) => requests.push(request.url()));
    await page.goto(url);
    await settled(page, "");
    const views = [await shown(page)];
    for (const photo of photos) {
      await page.setInputFiles("#photo", photo);
      await settled(page, require("node:path").basename(photo));
      views.push(await shown(page));
    }
    await page.screenshot({ path: screenshot });
    console.log(JSON.stringify({ views, requests }));
  } finally {
    await browser.close();
  }
})();
