/** What `plait plan` would say of the model, and whether training it fits a device. */

import { useState } from "react";
import type { Conditions, Totals as Figures } from "../api";
import { useEditor } from "../state/editor";
import { Command } from "./StatusBar";

/** The GiB that a program can have, which is a little under what the maker states. */
const GPUS = {
  T4: 15,
  "L4 or A10": 22,
  "A100 40 GB": 39,
  L40S: 44,
  "A100 or H100 80 GB": 79,
  H200: 139,
};
const OTHER = "other";

export function Totals() {
  const { check, isChecking, isDirty } = useEditor();
  const { totals } = check;
  return (
    <section className={isChecking ? "totals stale" : "totals"} aria-label="Totals">
      <div className="figures">
        <Figure
          label="parameters"
          value={
            totals && `${totals.estimated ? "≈ " : ""}${totals.parameters.toLocaleString("en")}`
          }
        />
        <Figure
          label={`FLOPs/${totals?.unit ?? "token"}`}
          title="Matmuls, forward and backward"
          value={totals?.flops}
        />
        <Figure label="peak memory" value={totals?.peak} />
      </div>
      <Choices />
      {totals ? (
        <Fit totals={totals} />
      ) : (
        <p className="verdict">Costs come back when the mistakes are mended.</p>
      )}
      {totals && (
        <details>
          <summary>All figures</summary>
          <div className="scroll">
            {Object.entries(totals.sections).map(([heading, figures]) => (
              <dl key={heading} aria-label={heading}>
                <h3>{heading}</h3>
                {Object.entries(figures).map(([label, figure]) => (
                  <div key={label}>
                    <dt>{label}</dt>
                    <dd>{figure}</dd>
                  </div>
                ))}
              </dl>
            ))}
            {[totals.conditions, ...totals.caveats].map((text) => (
              <p key={text}>{text}</p>
            ))}
            {!isDirty && <Command label="Plan command" line={check.plan} />}
          </div>
        </details>
      )}
    </section>
  );
}

function Figure({
  label,
  value,
  title,
}: {
  label: string;
  value: string | undefined;
  title?: string;
}) {
  return (
    <div title={title}>
      <output aria-label={label}>{value ?? "–"}</output>
      <span>{label}</span>
    </div>
  );
}

function Fit({ totals: { room, rows } }: { totals: Figures }) {
  if (!room) return <p className="verdict">Choose a device to see whether it fits.</p>;
  const fits = room.used <= 1;
  const share =
    room.used < 0.01 ? "under 1%" : `${Math.round(100 * room.used).toLocaleString("en")}%`;
  return (
    <div className={fits ? "verdict fits" : "verdict overflows"}>
      <div className="meter">
        <div style={{ width: `${Math.min(100, 100 * room.used)}%` }} />
      </div>
      <strong>{fits ? "Fits" : "Does not fit"}</strong>: training{" "}
      {rows === 1 ? "one row" : `${rows} rows`} takes {share} of {room.size}
    </div>
  );
}

function Choices() {
  const { check, conditions, setConditions } = useEditor();
  const [device, setDevice] = useState("");
  const change = (changes: Conditions) => setConditions({ ...conditions, ...changes });
  const positive = (text: string) => (Number(text) > 0 ? Number(text) : undefined);
  return (
    <div className="choices">
      <select
        aria-label="Device"
        value={device}
        onChange={({ target: { value } }) => {
          setDevice(value);
          change({ gpu_memory: value === OTHER ? (conditions.gpu_memory ?? 24) : positive(value) });
        }}
      >
        <option value="">This machine</option>
        {Object.entries(GPUS).map(([name, memory]) => (
          <option key={name} value={memory}>
            {name}
          </option>
        ))}
        <option value={OTHER}>Another GPU</option>
      </select>
      {device === OTHER && (
        <input
          type="number"
          aria-label="GiB of memory"
          placeholder="GiB"
          min={1}
          defaultValue={conditions.gpu_memory}
          onChange={({ target }) => change({ gpu_memory: positive(target.value) })}
        />
      )}
      <select
        aria-label="Precision"
        value={conditions.precision ?? check.precision}
        onChange={({ target }) => change({ precision: target.value })}
      >
        <option>fp32</option>
        <option>bf16</option>
      </select>
      <input
        type="number"
        aria-label="Rows in a batch"
        placeholder="1 row"
        min={1}
        onChange={({ target }) =>
          change({ rows: positive(String(Math.floor(Number(target.value)))) })
        }
      />
    </div>
  );
}
