import { useState } from "preact/hooks";
import { downloadTable } from "../download";
import { counted, number, percent } from "../format";
import { Await, Card, Choice, Dot, Empty, usePage } from "../parts";
import type { RunSelection } from "../selection";
import { useQuery } from "../server";
import type { Mistake, Responses } from "../types";

const SPLITS: [string, string][] = [
  ["test", "Test"],
  ["val", "Validation"],
  ["train", "Training"],
];
/** For each task: how to read the list, the title of a row's score, and its format. */
const TASK_TEXTS: Record<string, [string, string, (score: number) => string]> = {
  classify: [
    "The most confident mistakes come first. Many of those at one client suggest wrong labels.",
    "Confidence",
    percent,
  ],
  tag: [
    "Each marked word shows its true tag, and then the model's. The worst sentences come first.",
    "Wrong words",
    number,
  ],
  seq2seq: ["The model's output beside the target, with the lowest ROUGE-L first.", "ROUGE-L", percent],
  lm: ["The texts with the highest loss come first.", "Loss per token", number],
};

function Text({ text, pair, words }: Mistake) {
  if (!words) return pair ? `${text}\n${pair}` : text;
  return words.map(([word, truth, predicted], index) =>
    truth === predicted ? (
      `${word} `
    ) : (
      <span key={index}>
        <mark>
          {word} <small>{`${truth} → ${predicted}`}</small>
        </mark>{" "}
      </span>
    ),
  );
}

function List({ selection, errors }: { selection: RunSelection; errors: Responses["mistakes"] }) {
  const { mistakes, sample, rows } = errors;
  const [, title = "", format = number] = TASK_TEXTS[selection.run.task] ?? [];
  const [shown, pager] = usePage(mistakes, 10);
  const read = counted(sample, "row") + (sample < rows ? `, sampled from ${number(rows)}` : "");
  if (!mistakes.length) return <Empty>It makes no mistake in {read}.</Empty>;
  const sides = (["true", "said"] as const).filter((side) => mistakes[0]?.[side] !== undefined);
  const titles = sides.map((side) => (side === "true" ? "True" : "Predicted"));
  const hasClients = mistakes.some(({ client }) => client !== null);
  const save = () =>
    downloadTable("Mistakes", [
      ["Client", "Text", ...titles, title],
      ...mistakes.map((each) => [each.client, each.text, ...sides.map((side) => each[side]), each.score]),
    ]);
  return (
    <>
      <div class="row">
        <span>
          {selection.run.labels.length
            ? `It gets ${number(mistakes.length)} wrong of ${read}.`
            : `It was run on ${read}.`}
        </span>
        <div class="tools">
          {pager}
          <button type="button" onClick={save}>
            CSV
          </button>
        </div>
      </div>
      <table class="quotes">
        <thead>
          <tr>
            {hasClients && <th>Client</th>}
            {["Text", ...titles].map((each) => (
              <th key={each}>{each}</th>
            ))}
            <th class="number">{title}</th>
          </tr>
        </thead>
        <tbody>
          {shown.map((each) => {
            const index = selection.clientIndex(each.client ?? "");
            return (
              <tr key={each}>
                {hasClients && (
                  <td>
                    <button type="button" class="name" onClick={() => selection.chooseClient(index)}>
                      <Dot index={index} />
                      {each.client}
                    </button>
                  </td>
                )}
                <td>
                  <div class="quote">
                    <Text {...each} />
                  </div>
                </td>
                {sides.map((side) => (
                  <td key={side}>{each[side] || "(none)"}</td>
                ))}
                <td class="number">{format(each.score)}</td>
              </tr>
            );
          })}
        </tbody>
      </table>
    </>
  );
}

export function Mistakes({ selection }: { selection: RunSelection }) {
  const { run, client, modelVersion } = selection;
  const [split, setSplit] = useState<string>();
  const given = { run: run.name, client: client?.name, split };
  const query = useQuery("mistakes", given, { version: modelVersion, delay: 250 });
  return (
    <Card
      title="Mistakes"
      hint={TASK_TEXTS[run.task]?.[0]}
      tools={
        <Choice label="Rows" value={split ?? query.response?.split ?? "test"} options={SPLITS} onChange={setSplit} />
      }
      isWide
    >
      <Await query={query} loadingText="Running the model on a sample of the rows" isSlow>
        {(errors) => <List {...{ selection, errors }} />}
      </Await>
    </Card>
  );
}
