/** Edits as changes of text. tests/services/editor checks in a browser what they mean to Plait. */

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { test } from "node:test";
import type { Input } from "../src/api";
import type { Choice } from "../src/model/catalogue";
import * as edits from "../src/model/edits";
import { ModelFile } from "../src/model/file";
import { groupNodes } from "../src/model/grouping";
import { nodeNames, nodePath, type Scope } from "../src/model/scopes";
import { keys } from "../src/yaml/data";
import { inline, Refusal, shown, typed } from "../src/yaml/syntax";

const MODELS = "../conf/model";
const MLP = ["definitions", "feed_forward"];
const read = (name: string) => readFileSync(`${MODELS}/${name}.yaml`, "utf8");
const required = (...names: string[]) => names.map((name) => ({ name, required: true }));

function node(scope: Scope, name: string, inputs: Input[] = required("x")): edits.NodeAt {
  return { scope, name, parent: "", inputs };
}

function op(id: string, inputs: Input[] = required("x"), config: string[] = []): Choice {
  const schema = config.map((name) => ({
    name,
    type: "",
    required: false,
    default: "",
    about: "",
  }));
  const about = { aliases: [], summary: "", doc: "", formula: "", own: false };
  return { ...about, id, kind: "op", inputs, config: schema };
}

/** The lines that were taken out, and then those that were put in. */
function changes(before: ModelFile, after: ModelFile): string[] {
  const [old, now] = [before, after].map(({ text }) => text.split("\n")) as [string[], string[]];
  const only = (lines: string[], others: string[], sign: string) =>
    lines.filter((line) => !others.includes(line)).map((line) => sign + line.trim());
  return [...only(old, now, "-"), ...only(now, old, "+")];
}

test("in every template, an edit and its opposite give back the same bytes", () => {
  const names = readdirSync(MODELS).flatMap((file) => /^(.*)\.yaml$/.exec(file)?.[1] ?? []);
  const files = names.map((name) => ModelFile.of(read(name)));
  const templates = files.filter((file) => file.get(["graph"]) && !file.get(["defaults"]));
  assert.ok(templates.length >= 9);
  for (const file of templates) {
    const definitions = keys(file.get(["definitions"])).map((name) => ["definitions", name]);
    for (const scope of [[], ...definitions.slice(-1)]) {
      const all = nodeNames(file, scope);
      for (const name of [all[0], all.at(-1)] as string[]) {
        const path = nodePath(scope, name);
        const renamed = edits.renameNode(file, node(scope, name), "other");
        assert.equal(edits.renameNode(renamed, node(scope, "other"), name).text, file.text);
        const changed = edits.setConfig(file, path, "extra", typed("[1.0, $a]"));
        assert.ok(changes(file, changed).length <= 2);
        assert.equal(edits.setConfig(changed, path, "extra", null).text, file.text);
      }
    }
  }
});

test("a rename reaches wires, outputs and ties, and nothing else", () => {
  const file = ModelFile.of(read("gpt"));
  const renamed = edits.renameNode(
    edits.renameNode(file, node([], "head"), "top"),
    node([], "embed"),
    "no",
  );
  assert.equal(
    inline(renamed.get(["tie"]) ?? null),
    `{top.weight: "'no.weight' if $tied else null"}`,
  );
  assert.match(renamed.text, /\n {2}"no": {op: embedding.token.*\n {2}positions: {[^}]*in: "no",/);
  assert.match(renamed.text, /body_outputs: {hidden: norm, logits: top} {2}# What a task's head/);
  assert.equal(changes(file, renamed).length, 2 * 7);
  assert.throws(() => edits.renameNode(file, node([], "head"), "tokens"), Refusal);
});

test("a node that is put on a wire and deleted again leaves no trace", () => {
  const file = ModelFile.of(read("gpt"));
  const sockets: [edits.Socket, string, string[]][] = [
    [{ node: node(MLP, "act"), port: "x" }, "up", ["+act: {slot: activation, in: neg}"]],
    [{ scope: MLP, output: [] }, "drop", []],
  ];
  for (const [socket, source, more] of sockets) {
    const [inserted, name] = edits.insertNode(file, socket, source, op("math.neg"));
    const added = changes(file, inserted).filter((line) => line.startsWith("+"));
    assert.deepEqual(added, [`+neg: {op: math.neg, in: ${source}}`, ...more]);
    assert.equal(edits.deleteNode(inserted, node(MLP, name)).text, file.text);
  }
});

test("a definition keeps its output when a node is added after its last", () => {
  const [file] = edits.addNode(ModelFile.of(read("gpt")), MLP, op("math.neg"), "drop");
  assert.equal(file.get([...MLP, "output"]), "drop");
});

test("inputs keep their form, and go by name only if they must", () => {
  const inputs = [...required("a", "b"), { name: "mask", required: false, byName: true }];
  const cases: [string, string, string | null, string][] = [
    ["x", "b", "y", "[x, y]"],
    ["[x, 0.0]", "a", "y", "[y, 0.0]"],
    ["[x, y]", "a", null, "[null, y]"],
    ["[x, y]", "b", null, "x"],
    ["[x, y]", "mask", "m", "{a: x, b: y, mask: m}"],
    ["{b: y, a: x}", "b", "z", "{b: z, a: x}"],
  ];
  for (const [before, port, value, after] of cases) {
    const text = (given: string) => `graph:\n  n: {op: f, in: ${given}}  # Kept.\n`;
    const socket = { node: node([], "n", inputs), port };
    assert.equal(edits.connect(ModelFile.of(text(before)), socket, value).text, text(after));
  }
});

test("a replaced op keeps the config that it can take, the slot's included", () => {
  const file = ModelFile.of(read("gpt"));
  const replaced = edits.replaceOp(
    file,
    node([], "norm"),
    op("math.rmsnorm", required("x"), ["eps"]),
  );
  assert.deepEqual(changes(file, replaced), [
    "-norm: {slot: norm, in: layers}",
    "+norm: {op: math.rmsnorm, in: layers, config: {eps: $eps}}",
  ]);
});

test("a replaced op takes the inputs that were given by name", () => {
  const text = (given: string) => `graph: {n: {op: f, in: ${given}}}`;
  const file = ModelFile.of(text("{a: p, mask: m, c: r}"));
  const replaced = edits.replaceOp(file, node([], "n"), op("f", required("x", "mask")));
  assert.equal(replaced.text, text("{mask: m, c: r, x: p}"));
});

test("a preset gets only what differs from its template", () => {
  const file = ModelFile.of(read("gpt2_small"), [read("gpt")]);
  const changed = edits.deleteNode(file, node(MLP, "act"));
  const added =
    "\ndefinitions:\n  feed_forward:\n    graph:\n      act: null\n      down: {in: up}\n";
  assert.equal(changed.text, file.text + added);
  const renamed = edits.renameNode(file, node(MLP, "up"), "wide");
  assert.deepEqual(nodeNames(renamed, MLP), ["act", "down", "drop", "wide"]);
  assert.equal(renamed.get([...MLP, "output"]), "drop");
});

const HAND_WRITTEN = `graph:
    # The first.
    a:
        op: f   # Spaced.
        in:
        -   x
        config: &shared
            size: 1e-5

    b: {op: g, in: a, config: *shared}
    c:
        op: h
        in: [a, b]  # Both.
outputs: {y: c}`;

test("a file in another style keeps it", () => {
  const file = ModelFile.of(HAND_WRITTEN);
  const cases: [ModelFile, string, string][] = [
    [file.set(["graph", "a", "op"], "k"), "op: f ", "op: k "],
    [file.set(["graph", "a", "in"], ["z"]), "-   x", "-   z"],
    [file.set(["graph", "a", "when"], "$on"), "1e-5\n", "1e-5\n        when: $on\n"],
    [file.set(["graph", "b", "config", "n"], typed("2")), "*shared", "{size: 1e-5, n: 2}"],
    [file.set(["tie", "a.w"], "b.w"), "{y: c}", "{y: c}\n\ntie:\n    a.w: b.w"],
    [file.remove(["graph", "c", "in"]), "        in: [a, b]  # Both.\n", ""],
    [file.remove(["outputs", "y"]), "{y: c}", "{}"],
  ];
  for (const [changed, old, now] of cases)
    assert.equal(changed.text, HAND_WRITTEN.replace(old, now));
  assert.throws(() => file.remove(["graph", "a"]), Refusal); // Its anchor is in use.
});

test("a group takes its nodes' lines along, and the settings of the definition around it", () => {
  const grouped = groupNodes(ModelFile.of(HAND_WRITTEN), [node([], "c")], "tail");
  const definition = `definitions:
    tail:
        inputs: [a, b]
        graph:
            c:
                op: h
                in: [a, b]  # Both.
`;
  assert.ok(grouped.text.startsWith(definition), grouped.text);
  assert.ok(grouped.text.endsWith("    tail: {op: tail, in: [a, b]}\noutputs: {y: tail}"));

  const text =
    "definitions:\n  d:\n    config: {n: 1}\n    graph: {a: {op: f, in: x}, b: {op: f, in: a.q}, c: {op: g, in: [a, b]}}\n";
  const scope = ["definitions", "d"];
  const pair = groupNodes(ModelFile.of(text), [node(scope, "a"), node(scope, "b")], "pair");
  const graph = "{pair: {op: pair, in: x, config: {n: $n}}, c: {op: g, in: [pair.a, pair.b]}}";
  assert.equal(shown(pair.get([...scope, "graph"])), graph);
  assert.equal(shown(pair.get(["definitions", "pair", "output"])), "{a: a, b: b}");
});

test("what is typed into a field is written as it was meant", () => {
  const cases: [string, string][] = [
    ["1e-5", "1e-5"],
    ["0.0", "0.0"],
    ["no", "no"],
    ['"no"', '"no"'],
    ["4 * $width", "4 * $width"],
    ["min($a, 2)", '"min($a, 2)"'],
    ["$depths[0]", '"$depths[0]"'],
    ["'a' if $b else null", `"'a' if $b else null"`],
    ["a: b", '"a: b"'],
    ["{std: $std}", "{std: $std}"],
  ];
  for (const [text, yaml] of cases) {
    assert.equal(inline(typed(text)), yaml);
    assert.equal(shown(typed(text)), text);
  }
});
