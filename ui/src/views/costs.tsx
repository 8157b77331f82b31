/** What the run spent, and what each client got. A view that the run has no figures for is only named. */

import type { ComponentChildren } from "preact";
import { percentTick } from "../charts/axes";
import { Bars } from "../charts/bars";
import { Heat } from "../charts/heat";
import { Lines } from "../charts/lines";
import { Points } from "../charts/points";
import { bytes, isShare, number, runningSums } from "../format";
import { Card, Empty, usePage } from "../parts";
import { isHarmful, type RunSelection } from "../selection";
import { useTheme } from "../theme";
import type { Round } from "../types";

type Maybe = number | null | undefined;

interface PairsProps {
  selection: RunSelection;
  title: string;
  hint: string;
  /** A score's name, or the axis's title for what is no score. */
  unit: string;
  kinds: [string, string];
  pairs: [string, Maybe, Maybe][];
}

/** Two figures for each client. */
function Pairs({ selection, title, hint, unit, kinds, pairs }: PairsProps) {
  const theme = useTheme();
  const all = pairs.map(([name, ...values]) => ({ name, client: selection.clientIndex(name), values }));
  const [bars, pager] = usePage(
    all,
    10,
    all.find(({ client }) => client === selection.chosen),
  );
  const format = unit in selection.run.titles && isShare(unit) ? percentTick : number;
  return (
    <Card title={title} hint={hint} tools={pager}>
      {all.some(({ values }) => values.some((value) => typeof value === "number")) ? (
        <Bars
          name={title}
          titles={["Client", selection.title(unit)]}
          kinds={kinds.map((kind, index) => [kind, index ? theme.accent : theme.crowd])}
          chosen={selection.chosen}
          onClient={selection.chooseClient}
          {...{ bars, all, format }}
        />
      ) : (
        <Empty>No client holds test rows of its own.</Empty>
      )}
    </Card>
  );
}

export function CostViews({ selection }: { selection: RunSelection }) {
  const { run, chosen, clientIndex } = selection;
  const { personal, privacy, baselines, analysis, withheld } = run;
  const theme = useTheme();
  const score = run.test_scores[0] ?? "";
  const shared = { lastRound: selection.plottedRounds, round: selection.round, onRound: selection.chooseRound };
  const sent = (value: (round: Round) => number) =>
    runningSums(run.rounds.map(value)).map((total, round): [number, number] => [round, total]);
  const mauve = analysis.mauve?.clients ?? [];
  const views: [string, ComponentChildren][] = [
    [
      "Each client alone against the federation: train with --baselines.",
      !!baselines?.alone.length && (
        <Pairs
          {...{ selection, title: "Alone and federated", unit: score, kinds: ["Alone", "Federated"] }}
          hint="On all test rows: what a client's own data gives, and what it gets by joining."
          pairs={baselines.alone.map(({ name, test }) => [name, test?.[score], run.test?.[score]])}
        />
      ),
    ],
    [
      "Global against personal scores: train with --personalize or --algorithm ditto.",
      personal && (
        <Pairs
          {...{ selection, title: "Global and personal models", unit: score, kinds: ["Global", "Personal"] }}
          hint="On each client's own test rows. A personal model helps where the clients' data is really non-IID."
          pairs={personal.clients.map((each) => [each.name, each.global?.[score], each.personal?.[score]])}
        />
      ),
    ],
    [
      withheld.updates ? `The slope. ${withheld.updates}` : "The slope: run fedloom analyze RUN --slope.",
      analysis.slope && (
        <Card title="Slope" hint={run.words.slope.join(" ")}>
          <Points
            name="Slope"
            titles={["Loss on its own rows", "Change in test loss"]}
            points={analysis.slope.clients.map(({ name, own_loss: x, test_loss_change: y }) => ({
              ...{ name, x, y, client: clientIndex(name), isHarmful: isHarmful(run.clients[clientIndex(name)]) },
            }))}
            chosen={chosen}
            onClient={selection.chooseClient}
          />
        </Card>
      ),
    ],
    [
      withheld.data ? `MAUVE. ${withheld.data}` : "MAUVE between the clients' texts: run fedloom analyze RUN --mauve.",
      analysis.mauve && (
        <Card
          title="MAUVE"
          hint="How far two sets of texts overlap: 1 if they cannot be told apart, and near 0 if they always can."
        >
          <Heat
            name="MAUVE"
            rows={["Client", mauve.map(({ name }) => name)]}
            columns={["Against", [...mauve.map(({ name }) => name), "Test rows"]]}
            value={(row, column) => analysis.mauve?.pairs[row]?.[column] ?? mauve[row]?.test ?? Number.NaN}
            format={(value) => value.toFixed(2)}
            most={1}
            marked={mauve.findIndex(({ name }) => clientIndex(name) === chosen)}
            onRow={(row) => selection.chooseClient(clientIndex(mauve[row]?.name ?? ""))}
          />
        </Card>
      ),
    ],
    [
      "The privacy budget that is spent: train with --dp.",
      !!privacy?.budget && (
        <Card
          title="Privacy spent"
          hint="ε so far, against the budget. The smaller it is, the less any one unit can show in the model."
        >
          <Lines
            name="Privacy spent"
            title="ε"
            lines={[
              { name: "Spent", colour: theme.accent, points: run.rounds.map((each) => [each.round, each.epsilon]) },
              {
                name: "Budget",
                colour: theme.muted,
                dash: "dashed",
                symbol: "none",
                points: [0, selection.plottedRounds].map((round) => [round, privacy.budget]),
              },
            ]}
            {...shared}
          />
        </Card>
      ),
    ],
    [
      "Duplicate counts: train with --dedup drop.",
      privacy?.dedup === "drop" ? (
        <Pairs
          {...{ selection, title: "Duplicates", unit: "Training rows", kinds: ["Held", "Kept"] }}
          hint="One copy of each text is kept in the whole federation. The gap is a client's duplicates."
          pairs={Object.entries(privacy.counted).map(([name, kept]) => [
            name,
            run.clients[clientIndex(name)]?.train_rows,
            kept,
          ])}
        />
      ) : (
        privacy?.dedup === "reweight" && (
          <Card title="Duplicates">
            <Empty>Withheld: under --dedup reweight, each row's count stays with its client.</Empty>
          </Card>
        )
      ),
    ],
  ];
  const lacking = views.filter(([, view]) => !view).map(([how]) => how);
  return (
    <>
      <Card title="Bytes" hint="All that has crossed the network by the end of each round, over all clients.">
        <Lines
          name="Bytes"
          title="Sent so far"
          format={bytes}
          lines={[
            { name: "To the clients", colour: theme.muted, dash: "dashed", points: sent((each) => each.bytes_down) },
            { name: "To the server", colour: theme.accent, points: sent((each) => each.bytes_up) },
          ]}
          {...shared}
        />
      </Card>
      {views.map(([, view]) => view)}
      {lacking.length > 0 && (
        <Card title="Not in this run" hint="Each of these gets a view here, once a run has it.">
          <ul>
            {lacking.map((how) => (
              <li key={how}>{how}</li>
            ))}
          </ul>
        </Card>
      )}
    </>
  );
}
