// The report's entry point: the page of one search, from the overview inside the file.

import { h } from "./dom.js";
import { searchPage } from "./search.js";

const main = h("main");
document.body.append(h("div", { class: "masthead" }, h("strong", {}, "aspect-nas"), "Search report"), main);
searchPage(main).show(JSON.parse(document.getElementById("overview").textContent));
