import { render } from "preact";
import { App } from "./app";
import { storeToken } from "./token";
import "./style.css";

storeToken();
render(<App />, document.getElementById("app") as HTMLElement);
