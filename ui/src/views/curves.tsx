import { percentTick } from "../charts/axes";
import { type Line, Lines } from "../charts/lines";
import { figure, isShare, number, short } from "../format";
import { Card, Empty } from "../parts";
import type { RunSelection } from "../selection";
import { clientColour, useTheme } from "../theme";
import type { Round } from "../types";

const STYLES: Partial<Line>[] = [{}, { dash: "dashed", symbol: "rect" }, { dash: "dotted", symbol: "triangle" }];

export function Curves({ selection }: { selection: RunSelection }) {
  const { run, client, chosen } = selection;
  const theme = useTheme();
  const line = (name: string, colour: string, value: (round: Round) => number | null | undefined): Line => ({
    name,
    colour,
    points: run.rounds.map((each) => [each.round, value(each)]),
  });
  const clientLine = (what: string, key: string): Line[] =>
    client && chosen !== undefined
      ? [
          line(`${short(client.name, 12)}: ${what}`, clientColour(chosen), ({ round }) =>
            selection.figure(key, round, chosen),
          ),
        ]
      : [];
  const losses = [
    { ...line("Training", theme.muted, (each) => each.train_loss), ...STYLES[1] },
    line("Validation", theme.accent, (each) => each.val?.loss),
    ...clientLine("training", "train_loss").map((each) => ({ ...each, ...STYLES[1] })),
    ...clientLine("validation", "val_loss"),
  ];
  const [headline = "", ...others] = run.val_scores.filter((score) => score !== "any_entity_recall");
  const scores = [
    line(selection.title(headline), theme.accent, (each) => each.val?.[headline]),
    ...others.map((score, index) => ({
      ...line(selection.title(score), theme.greys[index % 3] ?? theme.muted, (each) => each.val?.[score]),
      ...(STYLES[index + 1] ?? { symbol: "diamond" }),
    })),
    ...clientLine("own rows", "val_score"),
  ];
  const shared = { lastRound: selection.plottedRounds, round: selection.round, onRound: selection.chooseRound };
  if (run.site) return null;
  if (!run.planned_rounds) {
    const validation = run.rounds[0]?.val;
    return (
      <Card title="Rounds" isWide>
        <p>
          This run has no rounds of training, so there are no curves.
          {run.settings.head_init === "solved" &&
            " Its head was solved in closed form, on the pretrained model's features."}
          {validation && ` Its validation ${run.titles[headline]} is ${figure(headline, validation[headline])}.`}
        </p>
      </Card>
    );
  }
  const waiting = run.rounds.length ? undefined : "It comes with the first round.";
  const hasLosses = run.rounds.some((each) => each.val || each.train_loss !== null);
  return (
    <>
      <Card
        title="Loss"
        hint="Lower is better. A validation loss that turns upward means overfitting. Click a round to choose it."
      >
        {hasLosses ? (
          <Lines name="Loss" title="Loss" lines={losses} {...shared} />
        ) : (
          <Empty>{run.withheld.scores ?? "It comes with the first round of training."}</Empty>
        )}
      </Card>
      <Card
        title="Validation scores"
        hint={[
          `${isShare(headline) ? "Higher" : "Lower"} is better.`,
          "Round 0 is the model before any gradient step, and the dashed line is the chosen round.",
          ...run.words.curves,
        ].join(" ")}
      >
        {headline ? (
          <Lines
            name="Validation scores"
            title={isShare(headline) ? "Score" : selection.title(headline)}
            lines={scores}
            format={isShare(headline) ? percentTick : number}
            {...shared}
          />
        ) : (
          <Empty>{waiting ?? run.withheld.scores ?? "This run has no validation rows."}</Empty>
        )}
      </Card>
    </>
  );
}
