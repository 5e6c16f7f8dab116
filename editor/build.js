// Builds the page into the Python package. With --check, it fails if what is there differs.

import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { build } from "esbuild";

const OUT = "../services/editor/static";
const BANNER = "/* Built from editor/ by `make editor`. licences.txt credits what is bundled. */";

const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "editor" },
    { in: "src/styles/editor.css", out: "editor" },
  ],
  outdir: OUT,
  bundle: true,
  minify: true,
  format: "esm",
  target: ["chrome123", "firefox120", "safari17.5"],
  legalComments: "none",
  lineLimit: 200,
  banner: { js: BANNER, css: BANNER },
  metafile: true,
  write: false,
});

const files = new Map(outputFiles.map(({ path, text }) => [basename(path), text]));
files.set("index.html", readFileSync("src/index.html", "utf8"));
files.set("licences.txt", licences(Object.keys(metafile.inputs)));

if (process.argv.includes("--check")) {
  const names = new Set([...files.keys(), ...readdirSync(OUT)]);
  const read = (path) => (existsSync(path) ? readFileSync(path, "utf8") : undefined);
  const stale = [...names].filter((name) => read(join(OUT, name)) !== files.get(name));
  if (stale.length) {
    console.error(`stale in services/editor/static: ${stale.join(", ")}\n  run \`make editor\``);
    process.exitCode = 1;
  }
} else {
  rmSync(OUT, { recursive: true, force: true });
  mkdirSync(OUT);
  for (const [name, text] of files) writeFileSync(join(OUT, name), text);
}

function licences(inputs) {
  const bundled = inputs.flatMap(
    (path) => /^node_modules\/((?:@[^/]+\/)?[^/]+)/.exec(path)?.[1] ?? [],
  );
  // dagre comes with graphlib inside it.
  const names = [...new Set([...bundled, "@dagrejs/graphlib"])].sort();
  const sections = names.map((name) => {
    const { version } = JSON.parse(readFileSync(`node_modules/${name}/package.json`, "utf8"));
    // React's own package for compiled components refers to React's licence, and has no copy.
    const folder = `node_modules/${name === "react-compiler-runtime" ? "react" : name}`;
    const file = readdirSync(folder).find((entry) => /^licen[cs]e/i.test(entry));
    if (!file) throw new Error(`${name} has no licence file`);
    return `${name} ${version}\n\n${readFileSync(join(folder, file), "utf8").trim()}\n`;
  });
  return sections.join(`\n${"-".repeat(80)}\n\n`).replaceAll("\r\n", "\n");
}
