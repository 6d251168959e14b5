// The tab that offers a checkpoint's model as files, and as a hub repository.

import { authorizeDownload, token } from "./api.js";
import { fill, h } from "./dom.js";
import { bytes, pythonLiteral, shellWord } from "./format.js";
import { tableOf } from "./paging.js";
import { notes, problem, snippet, spinner } from "./widgets.js";

function fileLink({ path, url }) {
  const link = h("a.key", { href: url, download: "" }, path);
  for (const event of ["click", "auxclick", "contextmenu"]) {
    link.addEventListener(event, () => authorizeDownload(link));
  }
  return link;
}

const COLUMNS = [
  ["File", "lead", fileLink],
  ["Size", "number", (file) => bytes(file.bytes)],
];

function hubRecipes({ repository, revision }) {
  if (repository === null)
    return h("p.note", "Hugging Face's libraries cannot spell this run's name.");
  return [
    h("h3", "With Hugging Face's libraries"),
    h(
      "p.quiet",
      "This gateway answers as the hub does",
      token() && ", with your token in HF_TOKEN",
      ".",
    ),
    snippet(
      "Command that downloads it",
      `export HF_ENDPOINT=${shellWord(location.origin)}`,
      `hf download ${shellWord(repository)} --revision ${shellWord(revision)}`,
    ),
    snippet(
      "Python that opens it",
      "model = AutoModel.from_pretrained(",
      `    ${pythonLiteral(repository)}, revision=${pythonLiteral(revision)}`,
      ")",
    ),
  ];
}

function folder(model) {
  const files = tableOf(model.files, {
    label: "Files",
    columns: COLUMNS,
    empty: "No files.",
    size: 20,
  });
  return h(
    "div.halves",
    h("div.stack", files, notes(model.notes)),
    h("div.stack", hubRecipes(model)),
  );
}

export function downloadsPanel({ ask, signal }) {
  const element = h("div.padded", spinner("Listing the files…"));
  ask("files", {}, signal)
    .then(folder, problem)
    .then((content) => fill(element, content));
  return element;
}
