"use client";

import { useEffect } from "react";
import { show } from "../../chat.js";

export default function Page() {
  useEffect(show, []);
  return <p>Rendered on the server</p>;
}
