// Draws detections on the canvas that holds their photo: masks, boxes, keypoints and captions.

const COLOURS = [
  [9, 67, 200], [200, 30, 60], [10, 135, 50], [130, 40, 190], [190, 100, 0],
  [0, 125, 150], [190, 30, 150], [100, 115, 0], [90, 70, 220], [140, 70, 40],
];
const LEAST_KEYPOINT_SCORE = 0.5;
const MOST_HIDDEN = 0.1; // of a box, by a caption
// The limbs between COCO's 17 keypoints, as chains: face, arms and shoulders, legs and hips, sides.
const BODY = [[3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12]];

const colourOf = (label) => COLOURS[label % COLOURS.length];
const area = ([x1, y1, x2, y2]) => Math.max(x2 - x1, 0) * Math.max(y2 - y1, 0);
const shared = (a, b) => a.map((value, index) => (index < 2 ? Math.max : Math.min)(value, b[index]));

export function draw(pen, detections) {
  const size = Math.max(pen.canvas.width, pen.canvas.height, 400) / 40;
  Object.assign(pen, { font: `${size}px system-ui`, textBaseline: "middle" });
  const bestLast = detections.toReversed();
  if (detections[0]?.mask) tintMasks(pen, bestLast);
  for (const { box, label, keypoints, angle } of bestLast) {
    pen.strokeStyle = pen.fillStyle = `rgb(${colourOf(label)})`;
    pen.lineWidth = Math.max(Math.min(size / 7, Math.sqrt(area(box)) / 25), 2);
    const outline = corners(box, angle);
    stroke(pen, [...outline, ...outline.slice(0, 2)]);
    if (keypoints) drawKeypoints(pen, keypoints);
  }
  drawCaptions(pen, detections, 1.4 * size);
}

// A rotated box is its upright box, turned clockwise by `angle` radians about its centre.
function corners([x1, y1, x2, y2], angle = 0) {
  const [cx, cy, cos, sin] = [(x1 + x2) / 2, (y1 + y2) / 2, Math.cos(angle), Math.sin(angle)];
  return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]].map(([x, y]) => [
    cx + (x - cx) * cos - (y - cy) * sin,
    cy + (x - cx) * sin + (y - cy) * cos,
  ]);
}

function stroke(pen, points) {
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}

// A mask has one value for each pixel of the photo, row by row.
function tintMasks(pen, detections) {
  const image = pen.getImageData(0, 0, pen.canvas.width, pen.canvas.height);
  for (const { mask, label } of detections) {
    const colour = colourOf(label);
    for (let pixel = 0; pixel < mask.length; pixel++) {
      if (!mask[pixel]) continue;
      for (let c = 0; c < 3; c++) image.data[4 * pixel + c] = (image.data[4 * pixel + c] + colour[c]) / 2;
    }
  }
  pen.putImageData(image, 0, 0);
}

// A keypoint is x, y and, from some models, a score.
function drawKeypoints(pen, points) {
  const isSeen = ([, , score = 1]) => score > LEAST_KEYPOINT_SCORE;
  pen.strokeStyle = "white";
  for (const chain of points.length === 17 ? BODY : []) {
    for (let i = 1; i < chain.length; i++) {
      const limb = [points[chain[i - 1]], points[chain[i]]];
      if (limb.every(isSeen)) stroke(pen, limb);
    }
  }
  for (const [x, y] of points.filter(isSeen)) {
    pen.beginPath();
    pen.arc(x, y, 1.3 * pen.lineWidth, 0, 2 * Math.PI);
    pen.fill();
  }
}

// Best first. A caption that would hide an object or another caption is left to the table.
function drawCaptions(pen, detections, height) {
  const taken = detections.map(({ box }) => box);
  for (const { box, score, label, name, angle } of detections) {
    const text = ` ${name} ${score.toFixed(2)} `;
    const { width } = pen.measureText(text);
    const [x, y] = corners(box, angle).reduce((top, corner) => (corner[1] < top[1] ? corner : top));
    const [left, top] = [Math.max(Math.min(x, pen.canvas.width - width), 0), Math.max(y - height, 0)];
    const place = [left, top, left + width, top + height];
    if (taken.some((other) => area(shared(place, other)) > MOST_HIDDEN * area(other))) continue;
    taken.push(place);
    pen.fillStyle = `rgb(${colourOf(label)})`;
    pen.fillRect(left, top, width, height);
    pen.fillStyle = "white";
    pen.fillText(text, left, top + height / 2);
  }
}
