// Usage: node page.mjs TEST PAGE CHROMIUM. `page.rs` makes the pages, and runs this.

import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { chromium } from "playwright-core";

const rungs = (page, which = "") =>
  page.$$eval(`#ladder g${which}`, (all) => all.map((rung) => [...rung.querySelectorAll("text")].map((text) => text.textContent)));
const chosenFrame = async (page) => Number((await rungs(page, ".chosen"))[0][0]);
const plotted = async (page) => (await page.textContent("#status")).match(/\d+/g).map(Number);

/** The box round the plot's pixels that have exactly a role's colour. */
const boxOf = (page, role) =>
  page.$eval(
    "#plot",
    (canvas, role) => {
      const wanted = getComputedStyle(document.documentElement).getPropertyValue(`--${role}`);
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      const box = { left: Infinity, right: 0, top: Infinity, bottom: 0 };
      for (let at = 0; at < data.length; at += 4) {
        if (data[at + 3] < 255 || `#${[...data.subarray(at, at + 3)].map((byte) => byte.toString(16).padStart(2, "0")).join("")}` !== wanted) continue;
        const [x, y] = [(at / 4) % canvas.width, Math.floor(at / 4 / canvas.width)];
        Object.assign(box, { left: Math.min(box.left, x), right: Math.max(box.right, x), top: Math.min(box.top, y), bottom: Math.max(box.bottom, y) });
      }
      return box;
    },
    role,
  );

/** Resent packets climb a good part of the plot, starting later than the first that were sent. */
async function assertSawtooth(page) {
  const [sent, resent] = [await boxOf(page, "sent"), await boxOf(page, "resent")];
  assert.ok(resent.bottom - resent.top > 80 && resent.left > sent.left + 100, JSON.stringify({ sent, resent }));
}

const tests = {
  async goBackN(page) {
    assert.deepEqual(await page.locator("#findings th").allTextContents(), ["loss", "timeout"]);
    assert.equal(await chosenFrame(page), 25);
    assert.deepEqual((await rungs(page, ":has(.cross)"))[0].slice(0, 3), ["22", "+819 us", "WRITE_MIDDLE 11205713, 1024 B"]);
    assert.equal((await rungs(page, ".resent"))[0][0], "38");
    await assertSawtooth(page);

    await page.click("#next");
    assert.equal(await chosenFrame(page), 75);
    await page.click('#findings [data-frame="122"]');
    assert.ok((await chosenFrame(page)) === 122 && (await page.isDisabled("#next")));

    await page.click("#whole");
    assert.deepEqual(await plotted(page), [149, 149]);
    const { x, y } = await page.locator("#plot").boundingBox();
    await page.mouse.move(x + 80, y + 100);
    await page.mouse.down();
    await page.mouse.move(x + 170, y + 100);
    await page.mouse.up();
    assert.ok((await plotted(page))[0] < 60);
    await page.mouse.click(x + 80, y + 440);
    assert.equal(await chosenFrame(page), 1);
  },

  async hostileName(page) {
    assert.ok((await page.textContent("h1")).endsWith('/"><img src=x onerror=alert(1)><script>&amp;'));
    assert.deepEqual([await page.locator("img").count(), await page.locator("script").count()], [0, 2]);
    assert.match(await page.textContent(".connection:visible h2"), /^#2 RC/);
    assert.deepEqual((await rungs(page, ".faulty")).map((texts) => [texts[0], texts[3]]), [["50", "icrc"]]);
    await page.press("#ladder", "Home");
    assert.deepEqual((await rungs(page)).slice(0, 3).map((texts) => texts[2]), ["CM REQ", "CM REP", "CM RTU"]);
    await page.selectOption("#connection", { index: 0 });
    assert.equal((await rungs(page)).length, 8);
  },

  async million(page) {
    assert.ok((await page.content()).length < 4e6 && (await page.locator("*").count()) < 2000);
    await assertSawtooth(page);
    await page.click("#whole");
    assert.ok((await plotted(page))[0] >= 1e6);
    await page.fill("#frame", "987654");
    await page.press("#frame", "Enter");
    assert.ok((await chosenFrame(page)) === 987654 && (await plotted(page))[0] < 1000);
    await page.click("#previous");
    await assertSawtooth(page);
  },
};

const [test, file, executablePath] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
try {
  const page = await browser.newPage({ viewport: { width: 1360, height: 900 } });
  const surprises = [];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => surprises.push(error));
  page.on("dialog", (dialog) => surprises.push(dialog.message()));
  page.on("request", (request) => request.isNavigationRequest() || surprises.push(request.url()));
  await page.goto(pathToFileURL(file).href);
  await page.waitForSelector("#explorer:not([aria-busy])");
  await tests[test](page);
  assert.deepEqual(surprises, []);
} finally {
  await browser.close();
}
