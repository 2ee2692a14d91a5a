// The report's entry point: the page of one search, from the overview inside the file.

import { h } from "./dom.js";
import { moment } from "./format.js";
import { searchPage } from "./search.js";

const { written, flags, ...overview } = JSON.parse(document.getElementById("overview").textContent);
const [main, title] = [h("main"), `Search report, written ${moment(written)}`];
document.body.append(h("div", { class: "masthead" }, h("strong", {}, "aspect-nas"), title), main);
searchPage(main, flags).show(overview);
