// On the search page: put the troubleshooting entries that fit above Sphinx's own results.
"use strict";

(function () {
  const entries = window.troubleshooting;
  const stemmer = new Stemmer();
  const box = document.createElement("section");
  box.id = "entry-results";
  document.getElementById("search-results").before(box);

  function stems(text) {
    const words = text.toLowerCase().match(/[a-z0-9]+/g) ?? [];
    const telling = words.filter((word) => !window.stopwords.has(word));
    return new Set(telling.map((word) => stemmer.stemWord(word)));
  }

  // The same rule as pipeparity.symptoms.matching.
  function byMessage(query) {
    const found = entries.filter((entry) => entry.patterns.some((p) => RegExp(p).test(query)));
    const causes = found.filter((entry) => !entry.echo);
    return causes.length ? causes : found;
  }

  // An entry must have most of the words in its title or keywords. Rare words count for more.
  function byWords(query) {
    const own = entries.map((entry) => stems(`${entry.title} ${entry.keywords}`));
    const weights = [...stems(query)].map((stem) => {
      const holders = own.filter((words) => words.has(stem)).length;
      return [stem, Math.log(1 + entries.length / Math.max(holders, 1))];
    });
    const share = (words) =>
      weights.reduce((sum, [stem, weight]) => sum + (words.has(stem) ? weight : 0), 0);
    const all = share({ has: () => true });
    return entries
      .map((entry, i) => ({ entry, score: share(own[i]) / all, size: stems(entry.title).size }))
      .filter(({ score }) => score > 0.5)
      .sort((a, b) => b.score - a.score || a.size - b.size)
      .slice(0, 3)
      .map(({ entry }) => entry);
  }

  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  function link(address, text) {
    return Object.assign(element("a", text), { href: address });
  }

  function item({ id, title, cause, fix }) {
    const lines = [["Cause: ", cause], ["Fix: ", fix]];
    const texts = lines.map(([label, text]) => element("p", element("b", label), text));
    return element("li", link(`troubleshooting.html#${id}`, title), ...texts);
  }

  function show() {
    const pasted = new URLSearchParams(location.hash.slice(1)).get("q");
    const query = pasted ?? new URLSearchParams(location.search).get("q") ?? "";
    const known = byMessage(query);
    const found = known.length ? known : byWords(query);
    box.className = found.length ? "found" : "";
    const heading = known.length ? "Entries for this error" : "Entries with these words";
    const page = link("troubleshooting.html", "Troubleshooting");
    const nothing = query.trim()
      ? "No known error or symptom matches. "
      : "Paste an error into the search box, or describe a symptom. ";
    box.replaceChildren(
      element("h1", "Search"),
      ...(found.length
        ? [element("h2", heading), element("ul", ...found.map(item))]
        : [element("p", nothing, page, " lists all known ones.")]),
    );
  }

  addEventListener("hashchange", show);
  show();
})();
