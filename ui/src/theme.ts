/** The colours that charts use. style.css has the same ones for the rest of the page. */

import { createContext } from "preact";
import { useContext } from "preact/hooks";

// Petroff (2021), "Accessible Color Sequences for Data Visualization", with its two greys last.
const CLIENTS = "#3f90da #ffa90e #bd1f01 #832db6 #a96b59 #e76300 #b9ac70 #92dadd #717581 #94a4a2".split(" ");
// Paul Tol's muted scheme, for labels and runs, which must not be taken for clients.
const OTHERS = "#44aa99 #ddcc77 #cc6677 #88ccee #882255 #999933 #aa4499 #117733 #6655bb".split(" ");

export const DISTINCT_CLIENTS = CLIENTS.length;
export const DISTINCT_OTHERS = OTHERS.length;
export const clientColour = (index: number) => CLIENTS[index % CLIENTS.length] as string;
export const otherColour = (index: number) => OTHERS[index % OTHERS.length] as string;

export const THEMES = {
  light: {
    card: "#ffffff",
    ink: "#1c2430",
    muted: "#5b6675",
    line: "#e2e5ea",
    crowd: "#b4bcc8",
    accent: "#0f766e",
    rising: ["#f2f8f7", "#7cc4b8", "#0b5751"],
    diverging: ["#8c510a", "#dfc27d", "#f6f6f4", "#80cdc1", "#01665e"],
    greys: ["#394453", "#6b7686", "#a3acb9", "#d5dae1"],
  },
  dark: {
    card: "#1a2029",
    ink: "#e6eaf0",
    muted: "#9ba6b5",
    line: "#2d3643",
    crowd: "#5b6778",
    accent: "#4fd1c0",
    rising: ["#1f2931", "#25776e", "#8ceadb"],
    diverging: ["#f0bd62", "#87652b", "#232a34", "#25776e", "#8ceadb"],
    greys: ["#d5dae1", "#9aa4b2", "#667283", "#3b4655"],
  },
};

export type Theme = typeof THEMES.light;
export const ThemeContext = createContext(THEMES.light);
export const useTheme = () => useContext(ThemeContext);
