import { useState } from "preact/hooks";
import { percent } from "../format";
import { Await, Card, Empty } from "../parts";
import type { RunSelection } from "../selection";
import { isReport, useQuery } from "../server";
import type { Prediction } from "../types";

export interface Texts {
  text: string;
  second: string;
}

interface FormProps {
  start?: Texts;
  /** The label of a second box, if there is one. */
  second?: string;
  action: string;
  onSubmit: (texts: Texts) => void;
}

export function TextForm({ start, second, action, onSubmit }: FormProps) {
  const box = (name: keyof Texts, label: string) => (
    <label>
      <span>{label}</span>
      <textarea
        name={name}
        aria-label={label}
        rows={2}
        required={name === "text"}
        readOnly={isReport}
        defaultValue={start?.[name]}
      />
    </label>
  );
  return (
    <form
      class="texts"
      onSubmit={(event) => {
        event.preventDefault();
        const typed = new FormData(event.currentTarget);
        onSubmit({ text: String(typed.get("text")), second: String(typed.get("second") ?? "") });
      }}
    >
      {box("text", "Text")}
      {second && box("second", second)}
      <button type="submit" class="primary" disabled={isReport}>
        {action}
      </button>
    </form>
  );
}

function Predicted({ text, scores, spans, output }: Prediction) {
  if (spans) {
    const letters = [...text]; // the server counts code points
    const stretch = (start?: number, end?: number) => letters.slice(start, end).join("");
    return (
      <p class="result">
        {spans.map(({ start, end, type, score }, index) => (
          <span key={start}>
            {stretch(spans[index - 1]?.end ?? 0, start)}
            <mark title={percent(score)}>
              {stretch(start, end)} <small>{type}</small>
            </mark>
          </span>
        ))}
        {stretch(spans.at(-1)?.end ?? 0)}
        {!spans.length && <small> (nothing found)</small>}
      </p>
    );
  }
  if (!scores) return <p class="result">{output || "(The output is empty.)"}</p>;
  const likeliest = Object.entries(scores).sort(([, a], [, b]) => b - a);
  return (
    <div class="result likelihoods">
      {likeliest.slice(0, 5).map(([label, score]) => (
        <div key={label}>
          <span>{label}</span>
          <progress value={score} aria-label={label} />
          <span>{percent(score)}</span>
        </div>
      ))}
    </div>
  );
}

export function TryModel({ selection: { run, modelVersion } }: { selection: RunSelection }) {
  const [texts, setTexts] = useState<Texts>();
  const query = useQuery("predict", texts ? { run: run.name, ...texts } : null, { version: modelVersion });
  return (
    <Card title="Try the model" hint="Type any text, and see what the best round's model makes of it." isWide>
      {isReport ? (
        <Empty>A report holds no model. Open the run with fedloom ui.</Empty>
      ) : (
        <TextForm second={run.has_pair ? "Second text" : undefined} action="Try it" onSubmit={setTexts} />
      )}
      {texts && (
        <Await query={query} loadingText="Running the model" isSlow>
          {(prediction) => <Predicted {...prediction} />}
        </Await>
      )}
    </Card>
  );
}
