import { percentTick } from "../charts/axes";
import { type Line, Lines } from "../charts/lines";
import { isShare, number, short } from "../format";
import { Card, Empty } from "../parts";
import type { Scene } from "../scene";
import { clientColour, useTheme } from "../theme";
import type { Round } from "../types";

const STYLES: Partial<Line>[] = [{}, { dash: "dashed", symbol: "rect" }, { dash: "dotted", symbol: "triangle" }];

export function Curves({ scene }: { scene: Scene }) {
  const { run, client, chosen } = scene;
  const theme = useTheme();
  const line = (name: string, colour: string, value: (round: Round) => number | null | undefined): Line => ({
    name,
    colour,
    points: run.rounds.map((each) => [each.round, value(each)]),
  });
  const own = (what: string, key: string): Line[] =>
    client && chosen !== undefined
      ? [
          line(`${short(client.name, 12)}: ${what}`, clientColour(chosen), ({ round }) =>
            scene.figure(key, round, chosen),
          ),
        ]
      : [];
  const losses = [
    { ...line("Training", theme.muted, (each) => each.train_loss), ...STYLES[1] },
    line("Validation", theme.accent, (each) => each.val?.loss),
    ...own("training", "train_loss").map((each) => ({ ...each, ...STYLES[1] })),
    ...own("validation", "val_loss"),
  ];
  const [headline = "", ...others] = run.val_scores.filter((score) => score !== "any_entity_recall");
  const scores = [
    line(scene.title(headline), theme.accent, (each) => each.val?.[headline]),
    ...others.map((score, at) => ({
      ...line(scene.title(score), theme.greys[at % 3] ?? theme.muted, (each) => each.val?.[score]),
      ...(STYLES[at + 1] ?? { symbol: "diamond" }),
    })),
    ...own("own rows", "val_score"),
  ];
  const shared = { lastRound: scene.plottedRounds, round: scene.round, onRound: scene.chooseRound };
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
        hint={`${isShare(headline) ? "Higher" : "Lower"} is better. Round 0 is the model before any gradient step, and the dashed rule is the chosen round.`}
      >
        {headline ? (
          <Lines
            name="Validation scores"
            title={isShare(headline) ? "Score" : scene.title(headline)}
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
