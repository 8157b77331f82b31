import { useState } from "preact/hooks";
import { downloadTable } from "../download";
import { counted, number, percent } from "../format";
import { Await, Card, Choice, Dot, Empty, usePage } from "../parts";
import type { Scene } from "../scene";
import { useAnswer } from "../server";
import type { Answers, Mistake } from "../types";

const SPLITS: [string, string][] = [
  ["test", "Test"],
  ["val", "Validation"],
  ["train", "Training"],
];
/** For each task: how to read the list, the title of a row's score, and its format. */
const READINGS: Record<string, [string, string, (score: number) => string]> = {
  classify: ["The surest mistakes come first. Many of those at one client suggest wrong labels.", "Sureness", percent],
  tag: [
    "Each marked word shows its true tag, and then the model's. The worst sentences come first.",
    "Wrong words",
    number,
  ],
  seq2seq: ["What the model writes beside the target, the least alike first.", "ROUGE-L", percent],
  lm: ["The texts that surprise the model most come first.", "Loss a token", number],
};

function Text({ text, pair, words }: Mistake) {
  if (!words) return pair ? `${text}\n${pair}` : text;
  return words.map(([word, wanted, said], at) =>
    wanted === said ? (
      `${word} `
    ) : (
      <span key={at}>
        <mark>
          {word} <small>{`${wanted} → ${said}`}</small>
        </mark>{" "}
      </span>
    ),
  );
}

function List({ scene, found }: { scene: Scene; found: Answers["mistakes"] }) {
  const { mistakes, sample, rows } = found;
  const [, title = "", format = number] = READINGS[scene.run.task] ?? [];
  const [shown, pager] = usePage(mistakes, 10);
  const read = counted(sample, "row") + (sample < rows ? `, drawn from ${number(rows)}` : "");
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
          {scene.run.labels.length ? `It gets ${number(mistakes.length)} wrong of ${read}.` : `It was run on ${read}.`}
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
            const place = scene.placeOf(each.client ?? "");
            return (
              <tr key={each}>
                {hasClients && (
                  <td>
                    <button type="button" class="name" onClick={() => scene.chooseClient(place)}>
                      <Dot place={place} />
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

export function Mistakes({ scene }: { scene: Scene }) {
  const { run, client, modelVersion } = scene;
  const [split, setSplit] = useState<string>();
  const given = { run: run.name, client: client?.name, split };
  const asked = useAnswer("mistakes", given, { version: modelVersion, delay: 250 });
  return (
    <Card
      title="Mistakes"
      hint={READINGS[run.task]?.[0]}
      tools={
        <Choice label="Rows" value={split ?? asked.answer?.split ?? "test"} options={SPLITS} onChange={setSplit} />
      }
      isWide
    >
      <Await asked={asked} doing="Running the model on a sample of the rows" isSlow>
        {(found) => <List {...{ scene, found }} />}
      </Await>
    </Card>
  );
}
