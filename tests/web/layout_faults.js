// Run in the page: lists text that overlaps other text, is cut off or is not a value, and cards that show nothing.
() => {
  const faults = [];
  const meet = (a, b, slack) => a.intersect({ x: b.x + slack, y: b.y + slack, width: b.width - 2 * slack, height: b.height - 2 * slack });
  for (const element of document.querySelectorAll(".chart > div")) {
    const name = element.getAttribute("aria-label");
    const drawn = element.chart.getZr().storage.getDisplayList(true);
    const texts = drawn
      .filter((each) => each.type === "tspan" && each.style.text.trim() && !each.invisible && !each.__clipPaths?.length)
      .map((each) => {
        const box = each.getBoundingRect().clone();
        if (each.transform) box.applyTransform(each.transform);
        // The upright box of a slanted text is mostly empty, so only its middle counts.
        const isSlanted = Math.abs((each.transform?.[0] ?? 1) * (each.transform?.[1] ?? 0)) > 0.1;
        return { text: each.style.text, box, isSlanted };
      });
    texts.forEach(({ text, box, isSlanted }, at) => {
      if (/^(NaN|undefined|null)\b/.test(text)) faults.push(`${name}: "${text}" is drawn`);
      if (box.x < -2 || box.y < -2 || box.x + box.width > element.clientWidth + 2 || box.y + box.height > element.clientHeight + 2) {
        faults.push(`${name}: "${text}" is cut off`);
      }
      for (const other of texts.slice(at + 1)) {
        const slack = isSlanted || other.isSlanted ? other.box.width / 2 - 1 : 2;
        if (!(isSlanted && other.isSlanted) && meet(box, other.box, slack)) faults.push(`${name}: "${text}" overlaps "${other.text}"`);
      }
    });
    if (!element.chart.getOption().series.some((each) => each.data?.length)) faults.push(`${name}: nothing is drawn`);
  }
  for (const card of document.querySelectorAll(".card, .heading, .controls, .side")) {
    const name = card.getAttribute("aria-label") ?? card.className;
    if (card.scrollWidth > card.clientWidth + 1) faults.push(`${name}: it is wider than its place`);
    if (/\b(NaN|undefined)\b/.test(card.innerText)) faults.push(`${name}: a value is missing from its text`);
    if (card.matches(".card") && !card.querySelector(":scope > :not(header, .hint)")) faults.push(`${name}: it is empty`);
  }
  for (const problem of document.querySelectorAll(".problem")) faults.push(problem.textContent);
  if (document.documentElement.scrollWidth > innerWidth) faults.push("The page is wider than the window");
  return faults;
}
