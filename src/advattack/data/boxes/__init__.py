"""Images with bounding boxes, in the formats of COCO, YOLO and Pascal VOC."""
