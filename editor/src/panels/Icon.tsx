import type { ButtonHTMLAttributes } from "react";

/** Strokes on a grid of 16. */
const ICONS = {
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  cross: "M4.5 4.5l7 7M11.5 4.5l-7 7",
  fit: "M2.5 6V2.5H6M10 2.5h3.5V6M13.5 10v3.5H10M6 13.5H2.5V10",
  undo: "M6 3L3 6l3 3M3 6h6.5a3.5 3.5 0 0 1 0 7H6",
  redo: "M10 3l3 3l-3 3M13 6H6.5a3.5 3.5 0 0 0 0 7H10",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  tick: "M3 8.5l3.5 3.5L13 4.5",
  theme: "M8 2.5a5.5 5.5 0 1 0 0 11a5.5 5.5 0 1 0 0-11v11M8 5h4.5M8 8h5.5M8 11h4.5",
  widen: "M5 5L2 8l3 3M11 5l3 3l-3 3M2 8h12",
  plait: "M4 1c0 5 8 2 8 7s-8 2-8 7M12 1c0 5-8 2-8 7s8 2 8 7",
};

export function Icon({ icon }: { icon: keyof typeof ICONS }) {
  return (
    <svg className="icon" viewBox="0 0 16 16" aria-hidden>
      <path d={ICONS[icon]} />
    </svg>
  );
}

interface IconButtonProps extends ButtonHTMLAttributes<HTMLButtonElement> {
  icon: keyof typeof ICONS;
  label: string;
}

export function IconButton({ icon, label, ...button }: IconButtonProps) {
  return (
    <button type="button" className="plain" title={label} aria-label={label} {...button}>
      <Icon icon={icon} />
    </button>
  );
}
