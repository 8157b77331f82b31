/** How the settings would partition the rows, and the sliders that set each client's share of them. */

import { counted, percent, sum } from "../format";
import { Await, Card, Dot, Empty } from "../parts";
import type { Query } from "../server";
import type { PartitionPreview, Values } from "../types";
import { bySplit, Mix, SPLITS } from "../views/mix";

const MAX_SLIDERS = 30;

function PartitionSummary({ task, rows, labels, clients, label_skew, notes, sources }: PartitionPreview) {
  const kinds = Object.keys(labels);
  const columns = ["text", "pair", "label", "target"].flatMap((role) =>
    sources[0]?.[role]?.toString() ? [` The ${role} is in “${sources[0][role]}”.`] : [],
  );
  return (
    <>
      <p>
        {`${counted(rows, "row")} for the task ${task}, across ${counted(clients.length, "client")}.${columns.join("")}`}
        {kinds.length > 0 && ` The label skew is ${label_skew.toFixed(2)}, where 0 is IID.`}
      </p>
      <Mix
        kinds={kinds.length ? kinds : SPLITS}
        unit={task === "tag" ? "Spans" : "Rows"}
        clients={clients.map((each) => ({
          name: each.name,
          counts: kinds.length ? kinds.map((label) => each.labels[label] ?? 0) : bySplit(each),
        }))}
      />
      {notes.map((note) => (
        <p key={note} class="hint">
          {note}
        </p>
      ))}
    </>
  );
}

export function Preview({ query, hasData }: { query: Query<PartitionPreview>; hasData: boolean }) {
  return (
    <Card title="Preview" hint="What each client would hold. It follows the settings.">
      {hasData ? (
        <Await query={query} loadingText="Reading the file">
          {(preview) => <PartitionSummary {...preview} />}
        </Await>
      ) : (
        <Empty>Choose or upload a file.</Empty>
      )}
    </Card>
  );
}

export function Shares({
  preview,
  values,
  change,
}: {
  preview?: PartitionPreview;
  values: Values;
  change: (changes: Values) => void;
}) {
  const written = /^ratios:([\d.,\s]+)$/.exec(String(values.partition))?.[1];
  const sizes = preview?.clients.map((each) => sum(bySplit(each))) ?? [];
  const parts =
    written?.split(",").map(Number) ?? sizes.map((size) => Math.max(Math.round((100 * size) / sum(sizes)), 1));
  if (parts.length < 2 || parts.length > MAX_SLIDERS) return null;
  return (
    <Card
      title="Each client's share"
      hint="Moving one replaces the partition with a random (IID) one in these proportions."
    >
      <div class="shares">
        {parts.map((part, index) => (
          <label key={index}>
            <Dot index={index} />
            <span>{index + 1}</span>
            <input
              type="range"
              aria-label={`Share of client ${index + 1}`}
              min={1}
              max={100}
              value={part}
              onInput={({ currentTarget }) =>
                change({ clients: "", partition: `ratios:${parts.with(index, currentTarget.valueAsNumber)}` })
              }
            />
            <span>{percent(part / sum(parts))}</span>
          </label>
        ))}
      </div>
    </Card>
  );
}
