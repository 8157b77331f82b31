/** Each client's rows by label, for a run and for the set-up's preview. */

import { useState } from "preact/hooks";
import { percentTick } from "../charts/axes";
import { Bars } from "../charts/bars";
import { Heat } from "../charts/heat";
import { number, range, sum } from "../format";
import { Choice, usePage } from "../parts";
import { DISTINCT_OTHERS, otherColour } from "../theme";

interface Props {
  kinds: string[];
  unit: string;
  clients: { name: string; counts: number[] }[];
  /** The clients' indices, in the order to show them. */
  order?: number[];
  chosen?: number;
  onClient?: (client: number) => void;
}

const PAGE = 12;

export function Mix({ kinds, unit, clients, order = range(clients.length), chosen, onClient }: Props) {
  const [scale, setScale] = useState("counts");
  const [shown, pager] = usePage(order, PAGE, chosen);
  const bar = (client: number) => {
    const { name = "", counts = [] } = clients[client] ?? {};
    const whole = scale === "shares" ? sum(counts) || 1 : 1;
    return { name, client, values: counts.map((count) => count / whole) };
  };
  const bars = shown.map(bar);
  const format = scale === "shares" ? percentTick : number;
  const scales: [string, string][] = [
    ["counts", unit],
    ["shares", "Shares"],
  ];
  return (
    <>
      <div class="row">
        <Choice label="Show" value={scale} options={scales} onChange={setScale} />
        {pager}
      </div>
      {kinds.length > DISTINCT_OTHERS ? (
        <Heat
          name="Labels by client"
          rows={["Client", bars.map(({ name }) => name)]}
          columns={["Label", kinds]}
          value={(row, column) => bars[row]?.values[column] ?? 0}
          format={format}
          marked={shown.indexOf(chosen ?? -1)}
          onRow={(row) => onClient?.(shown[row] ?? 0)}
          height={400}
          table={() => [["Client", ...kinds], ...order.map(bar).map(({ name, values }) => [name, ...values])]}
        />
      ) : (
        <Bars
          name="Labels by client"
          titles={["Client", scale === "shares" ? `Share of its ${unit.toLowerCase()}` : unit]}
          kinds={kinds.map((kind, index) => [kind, otherColour(index)])}
          all={order.map(bar)}
          most={scale === "shares" ? 1 : undefined}
          {...{ bars, format, chosen, onClient }}
          isStacked
        />
      )}
    </>
  );
}

export const SPLITS = ["Training", "Validation", "Test"];
export const bySplit = (client: Record<"train_rows" | "val_rows" | "test_rows", number>) => [
  client.train_rows,
  client.val_rows,
  client.test_rows,
];
