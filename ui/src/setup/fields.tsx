import { words } from "../format";
import type { Field, Values } from "../types";

/** The options whose names do not read well as they are. */
const LABELS: Record<string, string> = {
  lr: "Learning rate",
  server_lr: "Server learning rate",
  dp: "Differential privacy",
  dp_noise: "DP noise multiplier",
  dp_clip: "DP clipping norm",
  secure: "Secure aggregation",
};

interface Props {
  values: Values;
  change: (changes: Values) => void;
}

function Input({ field: { key, kind, choices, example }, values, change }: Props & { field: Field }) {
  const value = values[key] ?? "";
  const shared = { id: `field-${key}`, "aria-describedby": `help-${key}` };
  const set = (typed: Values[string]) => change({ [key]: typed });
  if (kind === "switch") {
    return (
      <input type="checkbox" checked={!!value} onChange={(event) => set(event.currentTarget.checked)} {...shared} />
    );
  }
  if (kind === "choice") {
    return (
      <select value={String(value)} onChange={(event) => set(event.currentTarget.value)} {...shared}>
        <option value="">Default</option>
        {choices.map((choice) => (
          <option key={choice}>{choice}</option>
        ))}
      </select>
    );
  }
  if (kind === "list") {
    const lines = [value].flat();
    return (
      <textarea
        rows={lines.length}
        placeholder={example.toLowerCase()}
        title="One a line"
        value={lines.join("\n")}
        onInput={(event) => set(event.currentTarget.value.split("\n"))}
        {...shared}
      />
    );
  }
  return (
    <input
      placeholder={example.toLowerCase()}
      value={String(value)}
      onInput={(event) => set(event.currentTarget.value)}
      {...shared}
    />
  );
}

export function Fields({ fields, ...rest }: Props & { fields: Field[] }) {
  return (
    <div class="fields">
      {fields.map((field) => (
        <div key={field.key}>
          <label for={`field-${field.key}`}>{LABELS[field.key] ?? words(field.key)}</label>
          <Input field={field} {...rest} />
          <small id={`help-${field.key}`}>{field.help}</small>
        </div>
      ))}
    </div>
  );
}
