import { show } from "../../chat.js";

show();
